"""Which spellings are one level, and their order."""

import pytest

import peer
from peer.data.columns import Columns
from peer.data.sources import load
from peer.data.spelling import level_positions, merge_levels
from tests.separate import Separate, plans_of


@pytest.mark.parametrize(
    ("lists", "merged"),
    [
        ([["Male"], ["male"], ["MALE", "f"], ["F"]], ["F", "MALE"]),
        ([["aa", "Aa"], ["AA"], ["AaBb", "aabb"]], ["AA", "Aa", "aa", "AaBb", "aabb"]),
        ([["Ltd."], ["Ltd"]], ["Ltd"]),
        ([["10", "other"], ["5", "-1", "0.5"]], ["-1", "0.5", "5", "10", "other"]),
        ([["0", "1"], ["no", "yes"], ["Y"]], ["no", "yes"]),
        ([["0", "1", "2"], ["no"]], ["0", "1", "2", "no"]),
        ([["N"], ["F"]], ["F", "N"]),
    ],
)
def test_sites_levels_merge_and_each_is_found_again(lists, merged):
    assert list(merge_levels(lists)) == list(merge_levels(lists[::-1])) == merged
    for levels in lists:
        assert len(set(level_positions(levels, merged)) - {-1}) == len(levels)


def test_a_genotype_that_was_never_seen_is_not_taken_for_another():
    assert level_positions(["aa", "Aa"], ["AA", "Aa"]) == [-1, 1]


def test_every_merge_is_named():
    sites = [{"k": ["Male", "male", "Ltd"] * 2, "y": range(6)}, {"k": ["Ltd."] * 2, "y": [1, 2]}]
    assert load(sites, Columns("y")).notes == (
        "Spellings merged in column 'k': 'Ltd' = 'Ltd.'; 'Male' = 'male'.",
    )


def test_a_fit_names_once_the_levels_that_sites_spelt_differently(table):
    sites = {
        site: table(
            "k,y\n" + "".join(f"{firm},{n}.5\nPlc,{n}.1\n" for n in range(5)), f"{site}.csv"
        )
        for site, firm in (("a", "Ltd"), ("b", "Ltd."))
    }
    merge = "spellings merged in column 'k': 'Ltd' = 'Ltd.'"
    notes = peer.fit(sites, "y").notes
    assert [note for note in notes if "merged" in note] == [f"S{merge[1:]}."]
    assert merge in Separate(plans_of(sites)).run().agents["a"].report.notes
