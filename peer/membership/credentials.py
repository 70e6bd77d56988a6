"""The certificates that say who is who, and a holder's files of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from peer.errors import BaygoError
from peer.storage import file_name

REMINDER_DAYS = 30
# Every agent answers to this name too, for clients that do not mind which one they reach.
ANY_AGENT = "agent.baygo"


class Role(StrEnum):
    AGENT = "agent"
    OPERATOR = "operator"
    PREDICTOR = "predictor"
    AUTHORITY = "authority"


@dataclass(frozen=True)
class Identity:
    role: Role
    agent: str = ""

    def __str__(self) -> str:
        return f"{self.role} {self.agent}".strip()

    @property
    def uri(self) -> str:
        return f"baygo://{self.role}/{quote(self.agent, safe='')}"

    @classmethod
    def from_uri(cls, uri: str) -> Identity | None:
        role, _, agent = uri.removeprefix("baygo://").partition("/")
        return cls(Role(role), unquote(agent)) if role in list(Role) else None

    def files(self, folder: Path) -> tuple[Path, Path]:
        """Its certificate and its key."""
        name = file_name(self.agent, "agent-{}.crt") if self.agent else f"{self.role}.crt"
        return folder / name, (folder / name).with_suffix(".key")

    def has_key_in(self, folder: Path | None) -> bool:
        return folder is not None and self.files(folder)[1].exists()


AUTHORITY, OPERATOR = Identity(Role.AUTHORITY), Identity(Role.OPERATOR)
PREDICTOR = Identity(Role.PREDICTOR)


def host_name(agent: str) -> str:
    """The name that TLS checks, so that an agent may be dialled at any address."""
    return f"{sha256(agent.encode()).hexdigest()[:32]}.{ANY_AGENT}"


def authority_files(folder: Path) -> tuple[Path, Path]:
    return folder / "authority.crt", folder / "authority.key"


def next_key_file(key: Path) -> Path:
    """Where `baygo join` puts a new key while the old is in use."""
    return key.with_suffix(".new")


def is_key_of(certificate: Path, key: Path) -> bool:
    try:
        public = serialization.load_pem_private_key(key.read_bytes(), None).public_key()
        return public == x509.load_pem_x509_certificate(certificate.read_bytes()).public_key()
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        return False


def issued_certificate(folder: Path, identity: Identity) -> bytes | None:
    """In DER, if the folder has one that its authority issued to that holder."""
    try:
        paths = identity.files(folder)[0], authority_files(folder)[0]
        parsed, issuer = (x509.load_pem_x509_certificate(path.read_bytes()) for path in paths)
        parsed.verify_directly_issued_by(issuer)
    except (OSError, ValueError, TypeError, InvalidSignature):
        return None
    return (
        parsed.public_bytes(serialization.Encoding.DER) if holder_of(parsed) == identity else None
    )


@dataclass(frozen=True)
class Credentials:
    """PEM bytes that have been checked against each other."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)
    expires: datetime

    @classmethod
    def load(cls, folder: Path | None, identity: Identity) -> Credentials:
        if folder is None:
            raise BaygoError(f"{identity} has no credentials: set `credentials` to their folder")
        paths = authority_files(folder)[0], *identity.files(folder)
        if is_key_of(paths[1], following := next_key_file(paths[2])):
            paths = paths[0], paths[1], following
        authority, certificate, key = (read_credential(path) for path in paths)
        try:
            parsed = x509.load_pem_x509_certificate(certificate)
            issuer = x509.load_pem_x509_certificate(authority)
            paired = (
                serialization.load_pem_private_key(key, None).public_key() == parsed.public_key()
            )
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise BaygoError(f"the credentials of {identity} in {folder} are damaged") from None
        try:
            parsed.verify_directly_issued_by(issuer)
        except (ValueError, TypeError, InvalidSignature):
            raise BaygoError(f"{paths[1]} was not issued by this network's {paths[0]}") from None
        if (holder := holder_of(parsed)) != identity:
            named = "no member" if holder in (None, AUTHORITY) else holder
            raise BaygoError(f"{paths[1]} is the certificate of {named}, not of {identity}")
        if not paired:
            raise BaygoError(f"{paths[2]} is not the key of {paths[1]}")
        if (expires := parsed.not_valid_after_utc) < datetime.now(UTC):
            raise BaygoError(
                f"{paths[1]} expired on {expires:%Y-%m-%d}: `baygo member add` renews it"
            )
        return cls(authority, certificate, key, expires)

    def reminder(self, holder: str) -> str | None:
        if self.expires - datetime.now(UTC) > timedelta(days=REMINDER_DAYS):
            return None
        return (
            f"the certificate of {holder} is valid until {self.expires:%Y-%m-%d}: "
            "`baygo member add` renews it"
        )


def der(pem: bytes) -> bytes:
    return x509.load_pem_x509_certificate(pem).public_bytes(serialization.Encoding.DER)


def holder_of(certificate: x509.Certificate) -> Identity | None:
    if certificate.subject == certificate.issuer:
        return AUTHORITY
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return Identity.from_uri(names.get_values_for_type(x509.UniformResourceIdentifier)[0])
    except (x509.ExtensionNotFound, IndexError):
        return None


def read_credential(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BaygoError(
            f"cannot read the credential {path}: {error.strerror}. `baygo init` and "
            "`baygo member add` issue credentials; only --insecure runs without them"
        ) from None
