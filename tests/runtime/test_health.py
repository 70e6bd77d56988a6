"""What `status` concludes from scripted reports of agents on a line, a to b to c."""

import pytest

from peer.runtime.health import examine
from peer.study.reports import AgentReport, NeighbourReport

LINE = {"a": "b", "b": "ac", "c": "b"}


def report(name, versions=(1, 1, 1), broken=(), **changes):
    def view(other):
        state = "down" if other in broken else "up"
        return NeighbourReport(state, None, 0, stalls=0, considered=1, rejected=0, problem=None)

    fields = {"rows": versions["abc".index(name)], "rounds": sum(versions), "phase": "idle"}
    fields |= {"following": None, "published": 1, "missing": (), "pending": False, "passed": False}
    fields |= {
        "agreement": str(versions),
        "left_out": {},
        "coefficients": {},
        "quality": {},
        "notes": (),
    }
    fields |= {"neighbours": {other: view(other) for other in LINE[name]}}
    return AgentReport(name, **fields | {"members": tuple(LINE), "versions": versions} | changes)


async def reasons(*moments):
    """Each moment is asked once. A verdict must come by the last, or else patience ends there."""
    waiting = list(moments)

    async def ask():
        return {each.id: each for each in (waiting.pop(0) if waiting[1:] else waiting[0])}

    return (await examine(ask, LINE, patience=0.05 if moments[1:] else 0)).reasons


def trailing(now, **changes):
    """Rows arrive at a, and each agent is one version behind the one before."""
    return [report(name, (now - hops, 1, 1), **changes) for hops, name in enumerate("abc")]


@pytest.mark.parametrize("pending", [False, True])
async def test_trailing_a_stream_is_healthy(pending):
    assert await reasons(trailing(5, pending=pending), trailing(7, pending=pending)) == ()


async def test_a_stream_is_not_complete_while_its_network_is_in_training():
    state = {"pending": True, "interim": "training has not finished"}
    assert len(await reasons(trailing(5, **state), trailing(7, **state))) == 3


async def test_an_agent_that_has_stopped_receiving_is_named_though_its_own_rows_grow():
    before, after = trailing(5), [*trailing(50)[:2], report("c", (3, 1, 99))]
    assert await reasons(before, after) == ("c has not received the newest rows of a.",)


async def test_refining_a_fit_of_fixed_rows_is_not_taken_for_a_stream():
    found = await reasons(trailing(5, rows=9, pending=True), trailing(7, rows=9, pending=True))
    assert [each.split(",")[0] for each in found] == [f"{name} is still learning" for name in "abc"]


async def test_rows_that_wait_are_healthy_and_a_problem_is_not():
    others = [report("b"), report("c")]
    assert await reasons([report("a", left_out={"min_rows": 2}), *others]) == ()
    assert await reasons([report("a", problems=("a lost rows",)), *others]) == ("a lost rows.",)


async def test_a_late_site_is_not_said_to_lack_its_own_data():
    assert await reasons([report("a"), report("b"), report("c", missing=("a", "c"))]) == (
        "c lacks the data of a.",
        "The model that c answers with has yet to include its own rows.",
    )


async def test_agents_that_agree_but_are_cut_off_are_not_healthy():
    found = await reasons([report("a", broken="b"), report("b", broken="a"), report("c")])
    assert found == ("No working path joins a to the others.",)


async def test_one_site_judges_by_its_own_links():
    assert await reasons([report("a")]) == ()
    assert await reasons([report("b", broken="c")]) == ("b has no link to c.",)
    starved = report("a")
    starved.neighbours["b"].stalls, starved.neighbours["b"].considered = 2, 0
    assert await reasons([starved]) == ("a asks b for its news, and gets no answer.",)


async def test_an_agent_that_idles_until_a_neighbour_starts_says_so():
    awaited = NeighbourReport("awaited", None, 0, stalls=0, considered=0, rejected=0, problem=None)
    waiting = report("b", missing=("c",), neighbours=report("b").neighbours | {"c": awaited})
    assert "b is giving c time to start." in await reasons([report("a"), waiting])
