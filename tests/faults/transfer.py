"""A model whose payload is as long as one likes, for transfers between real agents."""

from hashlib import sha256

import numpy as np

from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.rule import Publication
from peer.beliefs.parcel import Parcel


def noise(size):
    """Incompressible bytes."""
    return np.random.default_rng(0).bit_generator.random_raw(size // 8).view(np.uint8)


def pad_payloads(rule: EvidenceRule, padding):
    publish, extra = rule.publish, Parcel(arrays={"padding": padding})

    def padded():
        if (plain := publish()) is None:
            return None
        return Publication(plain.summary, lambda *asked: plain.payload(*asked) | extra)

    rule.publish = padded


def note_paddings(rule: EvidenceRule):
    """Returns a list, to which the hash of each padding that the rule is given is added."""
    read, hashes = rule.read, []

    def noting(neighbour, parcel):
        hashes.append(sha256(parcel.arrays["padding"]).hexdigest())
        return read(neighbour, parcel)

    rule.read = noting
    return hashes
