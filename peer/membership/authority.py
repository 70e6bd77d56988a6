"""A network's certificate authority: it makes keys and issues certificates."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from peer.errors import BaygoError
from peer.membership.credentials import (
    ANY_AGENT,
    AUTHORITY,
    Credentials,
    Identity,
    Role,
    authority_files,
    host_name,
    is_key_of,
    read_credential,
)
from peer.storage import write_atomically

_PEM, _DER = serialization.Encoding.PEM, serialization.Encoding.DER
VALID_DAYS = 825
_AUTHORITY_DAYS = 20 * 365
# A device without a clock battery starts in 1970, and must still accept certificates.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)


class Authority:
    """Its key is needed only to issue certificates, and belongs on no device."""

    def __init__(self, folder: Path, durable: bool = True) -> None:
        """Without `durable`, new keys are written without waiting for the disk."""
        if (paths := authority_files(folder))[0].exists() and not paths[1].exists():
            raise BaygoError(
                f"only the holder of authority.key can change the members, and {folder} has none"
            )
        certificate, key = (read_credential(path) for path in paths)
        try:
            parsed = x509.load_pem_x509_certificate(certificate)
            loaded = serialization.load_pem_private_key(key, None)
        except (ValueError, TypeError):
            raise BaygoError(f"the authority in {folder} is damaged") from None
        paired = loaded.public_key() == parsed.public_key()
        if not paired or not isinstance(loaded, ec.EllipticCurvePrivateKey):
            raise BaygoError(f"authority.key in {folder} is not the key of authority.crt")
        self._folder, self._subject, self._key = folder, parsed.subject, loaded
        self._certificate, self._durable = certificate, durable

    @classmethod
    def create(cls, folder: Path, durable: bool = True) -> Authority:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key, name = new_key(), _name(f"BayGO network {x509.random_serial_number():x}")
        _write(authority_files(folder), _self_signed(name, key), key, durable)
        return cls(folder, durable)

    def renew(self) -> None:
        """With the same name and key, so the old and the new vouch for the same certificates."""
        pem = _self_signed(self._subject, self._key).public_bytes(_PEM)
        write_atomically(authority_files(self._folder)[0], pem, mode=0o644)

    def issue(
        self,
        identity: Identity,
        days: float = VALID_DAYS,
        public_key: ec.EllipticCurvePublicKey | None = None,
    ) -> bytes:
        """For a new key, unless the holder keeps its own. Returns the certificate in DER."""
        paths = identity.files(self._folder)
        if public_key is None:
            key = new_key()
            certificate = self._certify(identity, key.public_key(), days)
            _write(paths, certificate, key, self._durable)
        else:
            certificate = self._certify(identity, public_key, days)
            write_atomically(paths[0], certificate.public_bytes(_PEM), mode=0o644)
            if not is_key_of(*paths):
                paths[1].unlink(missing_ok=True)
        return certificate.public_bytes(_DER)

    def courier(self) -> Credentials:
        """For handing out the list of members. Agents allow them nothing else."""
        key = new_key()
        certificate = self._certify(AUTHORITY, key.public_key(), VALID_DAYS)
        pem, expires = certificate.public_bytes(_PEM), certificate.not_valid_after_utc
        return Credentials(self._certificate, pem, key_pem(key), expires)

    def _certify(
        self, identity: Identity, key: ec.EllipticCurvePublicKey, days: float
    ) -> x509.Certificate:
        names: list[x509.GeneralName] = [x509.UniformResourceIdentifier(identity.uri)]
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if identity.role is Role.AGENT:
            names += [x509.DNSName(host_name(identity.agent)), x509.DNSName(ANY_AGENT)]
            purposes += [ExtendedKeyUsageOID.SERVER_AUTH]
        return (
            _certificate(_name(f"BayGO {identity.role}"), key, self._subject, self._key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .sign(self._key, hashes.SHA256())
        )


def issue_network(
    folder: Path, agents: Iterable[str], durable: bool = True
) -> dict[Identity, bytes]:
    """A new authority, a certificate for each agent, and one for each role of client."""
    authority = Authority.create(folder, durable)
    clients = Identity(Role.OPERATOR), Identity(Role.PREDICTOR)
    holders = *clients, *(Identity(Role.AGENT, agent) for agent in agents)
    return {identity: authority.issue(identity) for identity in holders}


def new_key() -> ec.EllipticCurvePrivateKey:
    # gRPC fails the handshake with an Ed25519 server certificate.
    return ec.generate_private_key(ec.SECP256R1())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _self_signed(name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    return (
        _certificate(name, key.public_key(), name, key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )


def _certificate(
    subject: x509.Name,
    key: ec.EllipticCurvePublicKey,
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
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(datetime.now(UTC) + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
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
    paths: tuple[Path, Path],
    certificate: x509.Certificate,
    key: ec.EllipticCurvePrivateKey,
    durable: bool,
) -> None:
    write_atomically(paths[1], key_pem(key), 0o600, durable)
    write_atomically(paths[0], certificate.public_bytes(_PEM), 0o644, durable)


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
