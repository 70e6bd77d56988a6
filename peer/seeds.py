"""Randomness that depends on what it is for, never on when it is drawn."""

import hashlib

import numpy as np


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """The generator for, say, `(seed, agent, round, "batch")`."""
    key = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=16).digest()
    return np.random.default_rng(int.from_bytes(key))


def secret_generator(secret: str, *purpose: object) -> np.random.Generator:
    """For noise that other sites must not guess, which the study's seed would let them."""
    key = hashlib.blake2b(repr((secret, *purpose)).encode()).digest()
    return np.random.default_rng(int.from_bytes(key))
