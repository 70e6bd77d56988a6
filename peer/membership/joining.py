"""A key that never leaves its device, and the request to certify it (PKCS #10)."""

from __future__ import annotations

from hashlib import sha256
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peer.errors import BaygoError
from peer.membership.authority import key_pem, new_key
from peer.membership.credentials import Identity, is_key_of, next_key_file
from peer.storage import file_name, write_atomically

_MOST_REQUEST_BYTES = 1 << 14


def make_request(folder: Path, identity: Identity) -> tuple[Path, str]:
    """Returns the request's file and its fingerprint. A key that is in use is left in use."""
    credentials = folder / "credentials"
    credentials.mkdir(mode=0o700, parents=True, exist_ok=True)
    certificate, path = identity.files(credentials)
    if is_key_of(certificate, following := next_key_file(path)):
        following.replace(path)
    path = following if is_key_of(certificate, path) else path
    try:
        # A key that still waits for its certificate stays, so an earlier request stays good.
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        write_atomically(path, key_pem(key := new_key()), mode=0o600)
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(identity.uri)])
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    signed = request.add_extension(names, critical=True).sign(key, hashes.SHA256())
    written = folder / file_name(identity.agent, "{}.request")
    write_atomically(written, signed.public_bytes(serialization.Encoding.PEM), mode=0o644)
    return written, fingerprint(key.public_key())


def read_request(path: Path, identity: Identity) -> ec.EllipticCurvePublicKey:
    try:
        with path.open("rb") as file:
            request = x509.load_pem_x509_csr(file.read(_MOST_REQUEST_BYTES))
        names = request.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
        key = request.public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey) or not request.is_signature_valid:
            raise ValueError
        if not isinstance(key.curve, ec.SECP256R1):
            raise ValueError
    except OSError as error:
        raise BaygoError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm, x509.ExtensionNotFound, x509.InvalidVersion):
        raise BaygoError(f"{path} is damaged, or is no request that `baygo join` wrote") from None
    if (asking := Identity.from_uri(uri)) != identity:
        raise BaygoError(f"{path} is the request of {str(asking)[:80]!r}, not of {identity}")
    return key


def fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Short enough for two people to compare by telephone."""
    form = serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
    return sha256(key.public_bytes(*form)).digest()[:12].hex("-", 2)
