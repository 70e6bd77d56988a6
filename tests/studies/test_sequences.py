"""One study after another on small masked sites: what their totals' difference covers."""

import asyncio

import numpy as np
import pytest

from peer.errors import BaygoError
from tests.faults.cluster import until
from tests.studies.sites import patients
from tests.studies.test_life_of_a_study import run

PLAIN = {"model": "linear", "site_effects": "none"}


@pytest.mark.parametrize("gaps", [(2, 2, 1, 2), (1, 0, 0, 0)])
async def test_small_sites_hide_a_few_missing_values_between_them(gaps, sites_of):
    sites = sites_of("abcd")
    for seed, (name, count) in enumerate(zip("abcd", gaps, strict=True)):
        bmi = np.random.default_rng(seed + 9).normal(25, 3, 100)
        bmi[:count] = np.nan
        sites.tables[name] = patients(seed, 100).assign(bmi=bmi)
    await sites.start()
    await sites.ask("first", formula="cost ~ age + days", **PLAIN)
    second = await sites.ask("second", formula="cost ~ age + days + bmi", **PLAIN)
    fewer = [100 - each.report.rows for each in second.outcome.agents.values()]
    # Less any one site's part, three rows for each of the four columns that the studies share.
    assert second.complete and sum(fewer) - max(fewer) >= 12 and sum(fewer) == 16
    third = await sites.ask("third", formula="cost ~ days", **PLAIN)
    assert third.complete and third.outcome.rows_used == 400


async def test_a_site_of_one_row_brings_no_padding_and_stays_small_as_it_grows(sites_of):
    """Its later means, less the difference of two totals, would be that row."""
    sites = sites_of("abcd")
    sites.tables = {
        name: each.assign(cost=each.cost + 300 * (name == "a"))
        for name, each in sites.tables.items()
    }
    sites.tables["d"] = patients(3, 41)[:1]
    sites.tables["a"].loc[5, "days"] = np.nan
    await sites.start()
    await sites.ask("first", formula="cost ~ age", model="linear")
    assert (await sites.ask("second", formula="cost ~ age + days", **PLAIN)).complete
    await sites.live["d"].study("first").add_rows(patients(3, 41)[1:])
    with pytest.raises(BaygoError, match="so little from the study first"):
        await sites.live["d"].study("second").add_rows(patients(3, 41)[2:])
    await until(lambda: sites["b"].report("first").rows_in_all == 491)
    assert "not exact" in str((await sites.operator.result("first", timeout=120)).outcome.notes)
    assert sites["d"].report("second").rows == 1


async def test_a_small_site_cannot_be_all_that_two_studies_differ_by(sites_of):
    sites = sites_of("abcde")
    sites.tables |= {"d": patients(3, 1), "e": patients(4, 1)}
    await sites.start()
    first = await sites.ask("first", sites="a,b,c,d", formula="cost ~ age", **PLAIN)
    assert first.complete and first.outcome.rows_used == 451
    for name, privacy in (("masked", "masked"), ("open", "open")):
        with pytest.raises(BaygoError, match="would show rows of d"):
            await sites.ask(name, sites="a,b,c", formula="cost ~ age", privacy=privacy, **PLAIN)
    joined = await sites.ask("joined", formula="cost ~ age", **PLAIN)
    assert joined.outcome.rows_used == 451 and list(joined.outcome.absent) == ["e"]
    assert not joined.complete


async def test_members_get_the_total_of_the_rows_and_no_other_sites_count(sites_of):
    sites = sites_of("abc")
    sites.tables = {name: patients(n, 71 + 6 * n) for n, name in enumerate("abc")}
    await sites.start()
    for name, options in (("line", PLAIN | {"target": "cost"}), ("table", {"model": "describe"})):
        whole = (await sites.ask(name, features="age", **options)).outcome.as_json()
        assert [each["rows"] for each in whole["agents"]] == [71, 77, 83]
        result = await sites.officer("a").result(name, timeout=120)
        seen = result.outcome.as_json()
        assert [each["rows"] for each in seen["agents"]] == [71, None, None]
        assert seen["complete"] and seen["rows_used"] == 231
        await asyncio.to_thread(result.save, sites.folder / name)
        told = sites["a"].host.register.find(name).progress
        await until(lambda told=told: len(told) == 3)
        assert {each.report.rows for each in told.values()} == {1}

    more = patients(7, 40)
    more.loc[0, "age"] = np.nan
    with pytest.raises(BaygoError, match="cannot use 1 of these rows"):
        await sites.live["a"].study("line").add_rows(more)
    more.to_csv(path := sites.folder / "more.csv", index=False)
    told = await run("add-rows", sites.folder / "hq", path, "--id=a", "--study=line", status=1)
    assert "cannot use 1 of these rows" in told


async def test_a_small_site_of_the_founding_study_cannot_be_left_out(sites_of):
    sites = sites_of("abcd", target="cost", features="age", **PLAIN)
    sites.tables["d"] = patients(3, 1)
    for name, table in sites.tables.items():
        await sites.start(name, data=table, data_sets={})
    assert (await sites.operator.result("default", timeout=120)).outcome.rows_used == 451
    with pytest.raises(BaygoError, match=r"study default, .* would show rows of d"):
        await sites.ask("rest", sites="a,b,c", formula="cost ~ age", **PLAIN)
