"""The fork server imports this first, and no other process should: it sets up the interpreter."""

import gc
import os
import pkgutil

# A collection would slow the imports here, and in a child it would only copy their pages.
gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)


def _use_once() -> None:
    """These libraries prepare themselves at their first use, which every agent would repeat."""
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, scheme = ec.generate_private_key(ec.SECP256R1()), ec.ECDSA(hashes.SHA256())
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    serialization.load_pem_private_key(key.private_bytes(*form, serialization.NoEncryption()), None)
    key.public_key().verify(key.sign(b"", scheme), b"", scheme)
    pkgutil.resolve_name("gc:freeze")


_use_once()
