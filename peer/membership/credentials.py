"""A network's certificate authority, and the certificates that say who is who."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from peer.errors import BaygoError
from peer.storage import file_name, write_atomically

VALID_DAYS = 825
REMINDER_DAYS = 30
_AUTHORITY_DAYS = 20 * 365
# A device without a battery wakes in 1970, and must still be let in.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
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


AUTHORITY, OPERATOR = Identity(Role.AUTHORITY), Identity(Role.OPERATOR)
PREDICTOR = Identity(Role.PREDICTOR)


def host_name(agent: str) -> str:
    """The name that TLS checks, so that an agent may be dialled at any address."""
    return f"{sha256(agent.encode()).hexdigest()[:32]}.{ANY_AGENT}"


def authority_files(folder: Path) -> tuple[Path, Path]:
    return folder / "authority.crt", folder / "authority.key"


@dataclass(frozen=True)
class Credentials:
    """PEM bytes that have been checked against each other."""

    authority: bytes
    certificate: bytes
    key: bytes
    expires: datetime

    @classmethod
    def load(cls, folder: Path | None, identity: Identity) -> Credentials:
        if folder is None:
            raise BaygoError(f"{identity} has no credentials: set `credentials` to their folder")
        paths = authority_files(folder)[0], *identity.files(folder)
        authority, certificate, key = (_read(path) for path in paths)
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


class Authority:
    """Its key is needed only to issue certificates, and belongs on no device."""

    def __init__(self, folder: Path) -> None:
        certificate, key = (_read(path) for path in authority_files(folder))
        try:
            parsed = x509.load_pem_x509_certificate(certificate)
            loaded = serialization.load_pem_private_key(key, None)
        except (ValueError, TypeError):
            raise BaygoError(f"the authority in {folder} is damaged") from None
        paired = loaded.public_key() == parsed.public_key()
        if not paired or not isinstance(loaded, ec.EllipticCurvePrivateKey):
            raise BaygoError(f"authority.key in {folder} is not the key of authority.crt")
        self._folder, self._subject, self._key = folder, parsed.subject, loaded

    @classmethod
    def create(cls, folder: Path) -> Authority:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key, name = _new_key(), _name(f"BayGO network {x509.random_serial_number():x}")
        _write(authority_files(folder), _self_signed(name, key), key)
        return cls(folder)

    def renew(self) -> None:
        """With the same name and key, so the old and the new vouch for the same certificates."""
        pem = _self_signed(self._subject, self._key).public_bytes(serialization.Encoding.PEM)
        write_atomically(authority_files(self._folder)[0], pem, mode=0o644)

    def issue(self, identity: Identity, days: float = VALID_DAYS) -> None:
        names: list[x509.GeneralName] = [x509.UniformResourceIdentifier(identity.uri)]
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if identity.role is Role.AGENT:
            names += [x509.DNSName(host_name(identity.agent)), x509.DNSName(ANY_AGENT)]
            purposes += [ExtendedKeyUsageOID.SERVER_AUTH]
        key = _new_key()
        certificate = (
            _certificate(_name(f"BayGO {identity.role}"), key, self._subject, self._key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
        )
        _write(identity.files(self._folder), certificate.sign(self._key, hashes.SHA256()), key)


def issue_network(folder: Path, agents: Iterable[str]) -> None:
    """A new authority, a certificate for each agent, and one for each role of client."""
    authority = Authority.create(folder)
    clients = Identity(Role.OPERATOR), Identity(Role.PREDICTOR)
    for identity in (*clients, *(Identity(Role.AGENT, agent) for agent in agents)):
        authority.issue(identity)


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


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BaygoError(
            f"cannot read the credential {path}: {error.strerror}. `baygo init` and "
            "`baygo member add` issue credentials; only --insecure runs without them"
        ) from None


def _new_key() -> ec.EllipticCurvePrivateKey:
    # gRPC fails the handshake with an Ed25519 server certificate.
    return ec.generate_private_key(ec.SECP256R1())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _self_signed(name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    return (
        _certificate(name, key, name, key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )


def _certificate(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    issuers_key: ec.EllipticCurvePrivateKey,
    days: float,
) -> x509.CertificateBuilder:
    """With the key identifiers of RFC 5280, 4.2.1.1 and 4.2.1.2, which strict clients demand."""
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuers_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(datetime.now(UTC) + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signer, critical=False)
    )


def _usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )


def _write(
    paths: tuple[Path, Path], certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey
) -> None:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(paths[1], private, mode=0o600)
    write_atomically(paths[0], certificate.public_bytes(pem), mode=0o644)
