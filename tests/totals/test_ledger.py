import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.membership.members import Roster
from peer.totals import ledger as module
from peer.totals.ledger import Ledger


def ledger_of(me, members="abcd", removed=""):
    return Ledger(Roster(me, (), tuple(sorted({me, *members})), tuple(removed)), lambda *_: None)


def written(origin, counter, header, value):
    ledger = ledger_of(origin)
    ledger.write(counter, header, np.full(len(header) + 1, value))
    return ledger


def pull(taker, giver):
    """Returns the number of payloads that it took."""
    for payloads in range(20):
        if not taker.has_news(giver.roster.me, giver.digest()):
            return payloads
        taker.merge(taker.read(giver.server()(taker.request(giver.digest()))), giver.roster.me)
    raise AssertionError("the news never ends")


def contents(ledger):
    return {header: values.tolist() for header, values in ledger.groups().items()}


records = st.tuples(
    st.sampled_from("Aabcdz"), st.integers(1, 3), st.sampled_from(["h", "hh"]), st.integers(1, 3)
)


@given(st.lists(records, min_size=1, max_size=12), st.randoms())
def test_the_newest_of_each_origin_is_kept_in_order_of_name(all_records, chance):
    newest = {}
    for record in sorted(all_records, key=lambda each: (each[1], written(*each).own.digest)):
        newest[record[0]] = record
    expected = {}
    for _, _, header, value in sorted(newest.values()):
        expected.setdefault(header, []).append([value] * (len(header) + 1))

    ledger, other = ledger_of("a"), ledger_of("b", members="bz")
    for record in chance.sample(all_records * 2, 2 * len(all_records)):
        ledger.merge(ledger.read(written(*record).pack()))
    pull(other, ledger)
    assert contents(ledger) == contents(other) == expected and ledger.whole == other.whole
    assert ledger.missing == tuple(name for name in "abcd" if name not in newest)


def test_withdrawal_and_removal_outlast_every_record():
    gone, ledger = written("b", 1, "h", 5), ledger_of("a", "ab", removed="c")
    gone.withdraw()
    for each in (gone, written("b", 9, "h", 5), written("c", 9, "h", 5)):
        ledger.merge(ledger.read(each.pack()))
    assert gone.own.is_tombstone and ledger.departed == ("b", "c") and not ledger.groups()


def test_a_backlog_comes_in_parts_and_a_server_keeps_its_snapshot(monkeypatch):
    monkeypatch.setattr(module, "_MOST_PAYLOAD_BYTES", 40)
    giver, taker = ledger_of("a"), ledger_of("a")
    early = giver.server()
    for origin, header in zip("abcd", ["h", "h", "h", "too long for it"], strict=True):
        giver.merge(giver.read(written(origin, 1, header, 2).pack()))
    assert early(taker.digest()).facts["origins"] == []
    assert pull(taker, giver) == 3 and contents(taker) == contents(giver)


def test_strangers_cannot_crowd_out_a_member(monkeypatch):
    monkeypatch.setattr(module, "MOST_MEMBERS", 5)
    ledger = ledger_of("a")
    for value, origin in enumerate("xyzd", 1):
        ledger.merge(ledger.read(written(origin, 1, "h", value).pack()))
    assert contents(ledger) == {"h": [[4, 4], [1, 1]]}


def test_the_own_record_is_checked_and_renewed_only_if_it_differs():
    ledger = written("a", 1, "h", 5)
    assert not ledger.write(2, "h", np.full(2, 5.0))
    for values in ([-1, 0], [1, np.nan], [1, 2, 3]):
        with pytest.raises(InvalidParcel):
            ledger.write(2, "h", np.array(values))
    assert (ledger.own.counter, ledger.own.rows) == (1, 5)


def test_an_origin_named_twice_is_refused():
    ledger = written("a", 1, "h", 5)
    pull(ledger, written("b", 1, "h", 6))
    with pytest.raises(InvalidParcel, match="twice"):
        ledger.read(ledger.pack() | Parcel({"origins": ["a", "a"]}))
