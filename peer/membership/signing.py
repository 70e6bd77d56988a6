"""ECDSA signatures that are bound to a network, a study and a purpose.

A signature is r and s, 32 bytes each, and then the signer's certificate in DER.
"""

from __future__ import annotations

import json
import ssl
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import AUTHORITY, Credentials, Identity, Role, der, holder_of

MOST_SIGNATURE_BYTES = 2048
_SCALAR_BYTES = 32
_ECDSA = ec.ECDSA(hashes.SHA256())


class Forged(InvalidParcel):
    """A bad signature. Honest agents pass on none, so the sender is reported."""


class Revoked(InvalidParcel):
    """Genuine, under a key that the list of members does not name. The sender's list may differ."""


@dataclass(frozen=True)
class Keyring:
    """One holder's key, and the certificates that it trusts.

    Without credentials it is a stand-in, whose signatures are empty and which accepts any.
    """

    network: str = ""
    credentials: Credentials | None = field(default=None, repr=False)
    # From the signed list, in DER; empty for a key that is revoked. A holder that is not here may
    # use any certificate that the authority issued to it.
    certificates: Mapping[Identity, bytes] = field(default_factory=dict, repr=False, hash=False)
    study: str = ""  # a signature made in one study is worthless in another

    def sign(self, label: str, data: bytes) -> bytes:
        """`label` names the purpose, such as "approval"."""
        if self.credentials is None:
            return b""
        key, certificate = _signer(self.credentials)
        r, s = utils.decode_dss_signature(key.sign(self._message(label, data), _ECDSA))
        return r.to_bytes(_SCALAR_BYTES) + s.to_bytes(_SCALAR_BYTES) + certificate

    def verify(self, signer: Identity, label: str, data: bytes, signature: bytes) -> None:
        """Raises Forged or Revoked. The date plays no part: a signature outlasts a link."""
        if self.credentials is None:
            return
        scalars, certificate = signature[: 2 * _SCALAR_BYTES], certificate_in(signature)
        r, s = int.from_bytes(scalars[:_SCALAR_BYTES]), int.from_bytes(scalars[_SCALAR_BYTES:])
        try:
            if not len(scalars) < len(signature) <= MOST_SIGNATURE_BYTES:
                raise InvalidSignature
            listed = self.certificates.get(signer) == certificate
            key = _public_key(certificate, signer, None if listed else self.credentials.authority)
            key.verify(utils.encode_dss_signature(r, s), self._message(label, data), _ECDSA)
        except InvalidSignature:
            raise Forged(f"the {label} of {signer} does not bear its signature") from None
        if not self.still_trusts(signer, signature):
            raise Revoked(f"the {label} of {signer} is signed with a revoked or replaced key")

    @property
    def certificate(self) -> bytes:
        return _signer(self.credentials)[1] if self.credentials else b""

    def lists(self, holder: Identity, certificate: bytes) -> bool:
        """Whether a certificate that the authority issued to `holder` is still the one it has."""
        return self.credentials is None or self.certificates.get(holder, certificate) == certificate

    def still_trusts(self, signer: Identity, signature: bytes) -> bool:
        """For a signature that has been verified, perhaps under an earlier list."""
        # A device can get a new key before it hears the list that names it.
        return self.lists(signer, certificate_in(signature)) or self.made(signature)

    def made(self, signature: bytes) -> bool:
        """Whether a signature that has been verified is of this very key."""
        return self.credentials is None or certificate_in(signature) == self.certificate

    def is_revoked(self, agent: str) -> bool:
        """Whether it has no key at all, as after its removal."""
        has_none = self.certificates.get(Identity(Role.AGENT, agent)) == b""
        return has_none and self.credentials is not None

    def revoked(self, but: Collection[str] = ()) -> list[Identity]:
        return [who for who, each in self.certificates.items() if not each and who.agent not in but]

    def for_calling(self, agent: str) -> Credentials | None:
        """With the agent's listed certificate as the only root, so no older key of its can answer.

        gRPC shows a caller nothing of the certificate that answered.
        """
        listed = self.certificates.get(Identity(Role.AGENT, agent))
        if self.credentials is None or listed is None:
            return self.credentials
        if not listed:
            raise BaygoError(f"the key of {agent} is revoked: `baygo member add` renews it")
        return replace(self.credentials, authority=ssl.DER_cert_to_PEM_cert(listed).encode())

    def _message(self, label: str, data: bytes) -> bytes:
        # JSON has no raw line break, so no two sets of fields give one message.
        return f"{json.dumps(['baygo', self.network, self.study, label])}\n".encode() + data


NO_KEYS = Keyring()


def certificate_in(signature: bytes) -> bytes:
    return signature[2 * _SCALAR_BYTES :]


@lru_cache(maxsize=256)
def _signer(credentials: Credentials) -> tuple[ec.EllipticCurvePrivateKey, bytes]:
    key = serialization.load_pem_private_key(credentials.key, None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)  # the authority certifies no other kind
    return key, der(credentials.certificate)


@lru_cache(maxsize=4096)
def _public_key(
    certificate: bytes, holder: Identity, authority: bytes | None
) -> ec.EllipticCurvePublicKey:
    """Raises InvalidSignature. Without `authority`, the signed list vouches for the certificate."""
    try:
        parsed = x509.load_der_x509_certificate(certificate)
        key = parsed.public_key()
        if authority is not None:
            issuer = x509.load_pem_x509_certificate(authority)
            parsed.verify_directly_issued_by(issuer)
            if holder_of(parsed) != holder or (holder == AUTHORITY) != (key == issuer.public_key()):
                raise InvalidSignature
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InvalidSignature from None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InvalidSignature
    return key
