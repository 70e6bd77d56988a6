"""Secure aggregation by pairwise masks, on a graph of fixed degree.

Two sites agree on a secret by X25519. ChaCha20 expands it, and one adds what the other subtracts.
There are no shares to recover a mask from, so nobody can unmask a site that is absent.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from hashlib import blake2b

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from peer.beliefs.parcel import InvalidParcel
from peer.totals.masking import ring

MOST_PARTNERS = 32


def partners(me: str, sites: Sequence[str]) -> list[str]:
    """All the others, or the nearest on a circle: a Harary graph, which no fewer sites can cut."""
    if len(sites) <= MOST_PARTNERS + 1:
        return [site for site in sites if site != me]
    # Sites with like ids often have one owner, so ids do not decide the order.
    circle = sorted(sites, key=lambda site: blake2b(json.dumps(site).encode()).digest())
    at, reach = circle.index(me), MOST_PARTNERS // 2
    return [circle[(at + step) % len(circle)] for step in range(-reach, reach + 1) if step]


class MaskKey:
    """Made afresh by each process and never stored, so no restart or backup can reuse a mask."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()
        self._agreed: dict[str, tuple[bytes, bytes]] = {}

    def secret_with(self, site: str, public: bytes) -> bytes:
        if site not in self._agreed or self._agreed[site][0] != public:
            try:
                secret = self._private.exchange(X25519PublicKey.from_public_bytes(public))
            except ValueError:
                raise InvalidParcel(f"{site} has announced a key that is unusable") from None
            self._agreed[site] = public, secret
        return self._agreed[site][1]


class Masks:
    """One site's, among the sites with these public `keys`. They serve only within `scope`."""

    def __init__(self, key: MaskKey, me: str, keys: Mapping[str, bytes], scope: str) -> None:
        self.me, self.sites = me, sorted(keys)
        self._key, self._keys, self._scope = key, keys, scope

    def noise(self, site: str, purpose: str, shape: tuple[int, int]) -> np.ndarray:
        """Uniform in the ring. Only this site and `site`, which may be itself, can compute it."""
        secret = self._key.secret_with(site, self._keys[site])
        label = json.dumps([self._scope, sorted([self.me, site]), purpose]).encode()
        key = blake2b(label, key=secret, digest_size=32, person=b"baygo mask").digest()
        # The key serves one stream, so the nonce can be fixed.
        stream = Cipher(ChaCha20(key, bytes(16)), None).encryptor()
        return ring.from_bytes(stream.update(bytes(8 * shape[0] * shape[1])), shape)

    def applied(self, addend: np.ndarray, stage: str) -> np.ndarray:
        masked, shape = addend.copy(), (addend.shape[0], addend.shape[1])
        for site in partners(self.me, self.sites):
            masked += self.noise(site, f"stage {stage}", shape) * (1 if self.me < site else -1)
        return ring.reduced(masked)
