"""Damages real messages in ways that get past the outer decoders, and feeds them to real rules."""

import json
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache
from random import Random

import numpy as np
import pandas as pd
import zstandard

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.authority import issue_network
from peer.membership.credentials import AUTHORITY, Credentials, Identity, Role
from peer.membership.documents import Batch, Document, Kind
from peer.membership.gossip import Gossip
from peer.membership.member_list import MemberList
from peer.membership.members import Roster
from peer.membership.network import Network
from peer.membership.signing import NO_KEYS, Keyring
from peer.protocol.events import ControlReceived, LinkOpened, Received
from peer.protocol.handshake import PROTOCOL, Hello, objection
from peer.protocol.messages import (
    Accept,
    Ack,
    Close,
    Heartbeat,
    Offer,
    Payload,
    Piece,
    Subscribe,
    Summary,
    Taken,
    Unsubscribe,
)
from peer.sim.simulator import Simulation
from peer.storage import read_parcel, write_parcel
from peer.totals.ledger import Ledger
from peer.wire.frames import CHUNK_BYTES, FrameReader, InvalidFrame, cut
from peer.wire.parcels import decode_parcel, encode_parcel, lay_out
from tests.problems import plan_for, regression_sites

_NUMBERS = [0, -1, 1, 0.5, -0.0, 2, 1e-320, 1e-150, 1e-30, 1e15, 1e38, 1e99, -1e99, 1e154, 1e308]
_NUMBERS += [np.nan, np.inf, -np.inf]
_WHOLE = [0, 1, -1, 2, 8, 255, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63), 2**64, 10**400]
_TEXTS = ["", "s0", "s1", "intercept", "x0", "[]", "{}", "null", "\ud800", "\x1b[2J", "x" * 5000]
_FACTS = [None, True, [], {}, [[]], [None], {"s0": "x"}, *_NUMBERS, *_WHOLE, *_TEXTS]

_LINES = {f"h{k}": {"intercept": 1.5, "x0": k - 1.0, "x1": 0.0} for k in range(3)}
_NET = {"model": "mlp", "hidden": [4], "local_steps": 1, "rounds": 8}
# Each with its kind of target.
RULES = {
    "linear": ("levels", {}),
    "linear, known noise": ("number", {"noise": 1, "prior_variance": 2}),
    "logistic": ("classes", {}),
    "masked": ("levels", {"privacy": "masked", "min_rows": 9}),
    "masked logistic": ("classes", {"privacy": "masked"}),
    "poisson": ("counts", {"model": "poisson"}),
    "discrete": ("number", {"hypotheses": _LINES, "noise": 4}),
    "baygo-paper": ("number", {"algorithm": "baygo-paper", "rounds": 6}),
    "baygo-paper, discrete": (
        "number",
        {"algorithm": "baygo-paper", "hypotheses": _LINES, "noise": 4, "rounds": 6},
    ),
    "uniform": ("number", {"algorithm": "uniform", "rounds": 6}),
    "neural": ("classes", _NET),
    "neural regression": ("number", _NET),
    "neural baygo-paper": ("classes", {**_NET, "algorithm": "baygo-paper"}),
    "diffusion": ("number", {"algorithm": "diffusion", "rounds": 10}),
    "diffusion, logistic": ("classes", {"algorithm": "diffusion", "rounds": 10}),
    "neural diffusion": ("classes", {**_NET, "algorithm": "diffusion"}),
    "multitask": ("number", {"algorithm": "multitask", "rounds": 10}),
    "subspace": (
        "number",
        {"algorithm": "subspace", "rounds": 10, "subspace": {f"s{n}": [1] for n in range(3)}},
    ),
    "dif-maml": ("levels", {**_NET, "algorithm": "dif-maml", "task": "kind", "shots": 2}),
    "social": ("classes", {"algorithm": "social", "training_rounds": 2, "rounds": 10}),
}


@cache
def plan_of(rule, folder):
    (target, options), sites = RULES[rule], regression_sites([24, 18, 30])
    for site in sites.values():
        if target == "levels":
            site["kind"] = np.resize(["a", "b", "c"], len(site))
        elif target == "classes":
            site["y"] = np.resize(["u", "v", "u", "w"], len(site))
        elif target == "counts":
            site["y"] = site["y"].abs().round()
    if options.get("algorithm") == "social":
        pd.concat(sites.values())[:10].to_csv(folder / "stream.csv", index=False)
        options = {**options, "stream": folder / "stream.csv"}
    return plan_for(sites, graph="complete", **options)


def unchecked(parcel):
    """As `encode_parcel` would give it, were it not to refuse what is bad."""
    return lay_out(json.dumps(parcel.facts), parcel.arrays)


def _damaged_fact(chance, fact):
    if isinstance(fact, str) and fact.startswith("[") and chance.random() < 0.8:
        with suppress(ValueError):
            return json.dumps(_damaged_fact(chance, json.loads(fact)))
    if isinstance(fact, list | dict) and fact and chance.random() < 0.8:
        fact = fact.copy()
        key = chance.choice(list(fact) if isinstance(fact, dict) else range(len(fact)))
        if (draw := chance.random()) < 0.2:
            del fact[key]
        elif draw < 0.35 and isinstance(fact, list):
            fact.append(fact[key])
        else:
            fact[key] = _damaged_fact(chance, fact[key])
        return fact
    alike = {int: _WHOLE, float: [float(each) for each in _NUMBERS], str: _TEXTS}.get(type(fact))
    return chance.choice(alike if alike and chance.random() < 0.7 else _FACTS)


def _damaged_array(chance, array):
    array, draw = array.copy(), chance.random()
    if draw < 0.75 and array.size:
        real, flat = array.dtype.kind == "f", array.reshape(-1)
        start = chance.randrange(array.size)
        where = chance.choice([slice(start, start + 1)] * 3 + [slice(start, None), slice(None)])
        value = np.array(chance.choice(_NUMBERS if real else _WHOLE[:-2]))
        flat[where] = flat[where] * value if real and draw < 0.25 else value.astype(array.dtype)
        return array
    flat = array.reshape(-1)
    others = flat[:0], flat[:-1], np.tile(flat, 2), array[None], flat[::-1], np.zeros(())
    return chance.choice([*others, array.astype(chance.choice("?bqQfd"))])


def damaged_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(min(len(data), chance.choice([32, 512, 1 << 20])) + 1)
        size = chance.choice([1, 1, 1, 4, len(data)])
        data[at : at + size] = chance.choice(
            [chance.randbytes(min(size, 4)), b"", b"\xff" * 9, b"\0", data[at : at + size] * 2]
        )
    return bytes(data)


def damaged_body(chance, body):
    parcel = decode_parcel(body, 1 << 24)
    facts, arrays = dict(parcel.facts), dict(parcel.arrays)
    if not (facts or arrays) or chance.random() < 0.05:
        return damaged_bytes(chance, body)
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        entries = chance.choice([each for each in (facts, arrays, arrays) if each] or [{0: 0}])
        name = chance.choice(list(entries))
        if chance.random() < 0.05:
            del entries[name]
        else:
            damage = _damaged_array if entries is arrays else _damaged_fact
            with np.errstate(all="ignore"):
                entries[name] = damage(chance, entries[name])
    return unchecked(Parcel(facts, arrays))


DAMAGED_KINDS = [(Summary,), (Payload,), (Subscribe,), (Summary, Payload, Subscribe)]


def fuzz_rule(rule, seed, folder, kinds=None):
    """What s0 hears from s1 is often damaged. Nothing may be raised, and nobody may diverge."""
    chance, counts = Random(f"{rule} {seed}"), Counter()
    simulation = Simulation(plan_of(rule, folder))
    victim, share = simulation.agents["s0"], chance.choice([0.2, 0.5, 1])
    drawn = chance.choice(DAMAGED_KINDS)
    kinds = (kinds or drawn) if victim.learner.follows else (Summary,)
    handle, rows = victim.node.handle, simulation.plan.sites["s1"].rows
    streams = simulation.plan.study.is_exact

    def damage(message):
        """What is to be combined is damaged anew until it passes the rule's checks."""
        is_combined = isinstance(message, Payload) or not victim.learner.follows
        for _ in range(chance.choice([0, 10]) * is_combined):
            counts["messages"] += 1
            try:
                body = damaged_body(chance, message.body)
                with np.errstate(all="ignore"):
                    victim.learner.rule.read("s1", decode_parcel(body, 1 << 24))
                return body
            except InvalidParcel:
                counts["rejected"] += 1
        counts["messages"] += 1
        return damaged_body(chance, message.body)

    def handle_damaged(event, now):
        counts["events"] += 1
        from_s1 = isinstance(event, Received) and event.neighbour == "s1"
        chosen = from_s1 and isinstance(message := event.message, kinds) and message.body
        if chosen and chance.random() < share:
            event = Received("s1", replace(message, body=damage(message)))
        return handle(event, now)

    victim.node.handle = handle_damaged
    logging.disable()
    try:
        while counts["events"] < 200 and simulation.now < 0.2:
            simulation.run_until(simulation.now + 0.01)
            if streams:
                simulation.instruct("s1", rows[: chance.randint(1, 9)])
    finally:
        logging.disable(logging.NOTSET)
    for agent in simulation.agents.values():
        assert agent.learner.diverged is None, agent.learner.diverged
        str(json.loads(agent.report().to_json())["notes"]).encode()
        if (posterior := agent.learner.result()[0]) is not None:
            encode_parcel(posterior.pack())
    rejected = counts["rejected"] + victim.learner.rejections.counts["s1"]
    return Counter(messages=counts["messages"], rejected=rejected)


_PARCEL = Parcel(
    {"names": ["a", "é"], "count": 3, "share": 0.5},
    {"mean": np.arange(6.0).reshape(2, 3), "flags": np.array([True]), "one": np.array(7)},
)
_HELLO = Hello(PROTOCOL, "a", "b", 1, '{"model": "linear", "levels": {"kind": ["é"]}}', 1.0)
_MESSAGES = [_HELLO, Summary(3, 2, 1, b"body"), Ack(2), Subscribe(1, 2, b""), Unsubscribe(1)]
_MESSAGES += [Payload(1, bytes(2 * CHUNK_BYTES + 1)), Heartbeat(), Offer("é", 1), Close("é", 1)]
_MESSAGES += [Accept("é", 1, 2, _HELLO.specification), Piece(b"[]", True), Taken()]


def fuzz_decoders(seed, folder):
    """Frames, hellos, parcels and a stored file. Only InvalidFrame or InvalidParcel may come."""
    chance, counts = Random(seed), Counter()
    reader, ours = FrameReader(lambda channel: 1 << 20), replace(_HELLO, sender="b")

    def attempt(decode, *arguments):
        counts["messages"] += 1
        try:
            return decode(*arguments)
        except (InvalidFrame, InvalidParcel):
            counts["rejected"] += 1

    for message in chance.choices(_MESSAGES, k=30):
        for frame in cut(message, channel=seed % 3):
            frame = damaged_bytes(chance, frame) if seed % 4 else frame
            _, found = attempt(reader.feed, frame) or (0, None)
            if isinstance(found, Hello):
                assert (objection(found, ours, ["a"]) or "").isprintable()
    body = encode_parcel(_PARCEL)
    for _ in range(20):
        inner = zstandard.compress(damaged_bytes(chance, zstandard.decompress(body)))
        for damaged in (inner, damaged_bytes(chance, body), damaged_body(chance, body)):
            attempt(decode_parcel, damaged, 1 << 20)
    whole, path = folder / "whole.safetensors", folder / "damaged.safetensors"
    if not whole.exists():
        write_parcel(whole, _PARCEL)
    for _ in range(5):
        path.write_bytes(damaged_bytes(chance, whole.read_bytes()))
        if (stored := attempt(read_parcel, path)) is not None:
            assert stored.facts == _PARCEL.facts
            np.testing.assert_equal(stored.arrays, _PARCEL.arrays)
    return counts


@cache
def _keyrings(folder):
    issue_network(folder / "keys", "ab")
    holders = AUTHORITY, Identity(Role.AGENT, "a"), Identity(Role.AGENT, "b")
    return [Keyring("net", Credentials.load(folder / "keys", each)) for each in holders]


def _said_in(ledger):
    values = {header: each.tolist() for header, each in ledger.groups().items()}
    return ledger.versions.tolist(), values, ledger.rows_by_origin(), ledger.seals(["a"])


def fuzz_signed(seed, folder):
    """Documents and signed records. With keys, nothing may be taken that its origin did not say."""
    chance, counts, has_keys = Random(seed), Counter(), seed % 4 > 0
    authority, a, b = _keyrings(folder) if has_keys else [NO_KEYS] * 3
    listed = MemberList.of(Network().linked(0, "ab"), {}).signed(authority, 2)
    note = Document.signed(a, Identity(Role.AGENT, "a"), "note", "é", b"text")
    batch = Batch((listed, note), ((note.key, note.rank),), (listed.key, note.key)).encode()
    head, _, rest = batch.partition(b"\n")

    def keep(document):
        said = [replace(each, signature=document.signature) for each in (listed, note)]
        assert document in said or not has_keys

    origin = Ledger(Roster("a", (), ("a", "b"), keyring=a), lambda *_: None)
    origin.write(3, "h", np.array([5.0, 1.5]), (1, 2))
    for _ in range(20):
        gossip = Gossip("b", b, lambda *_: None, lambda *_: counts.update(["rejected"]), keep)
        gossip.register(Kind("note", [Role.AGENT]))
        gossip.handle(LinkOpened("a"))
        odd = json.dumps(_damaged_fact(chance, json.loads(head))).encode() + b"\n" + rest
        for message in (Piece(odd, True), Taken(), Piece(damaged_bytes(chance, batch), True)):
            gossip.handle(ControlReceived("a", message))
        ledger = Ledger(Roster("b", (), ("a", "b"), keyring=b), lambda *_: None)
        counts["messages"] += 3
        try:
            parcel = decode_parcel(damaged_body(chance, encode_parcel(origin.pack())), 1 << 20)
            ledger.merge(ledger.read(parcel))
        except InvalidParcel:
            counts["rejected"] += 1
        # The hash covers the signature, which has other valid spellings.
        assert not (ledger.whole and has_keys) or _said_in(ledger) == _said_in(origin)
    return counts
