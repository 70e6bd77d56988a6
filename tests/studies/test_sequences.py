"""One study after another on small masked sites: what their totals' difference covers."""

import numpy as np
import pytest

from peer.errors import BaygoError
from tests.studies.sites import patients

PLAIN = {"model": "linear", "site_effects": "none"}


@pytest.mark.parametrize("gaps", [(2, 2, 1, 2), (1, 0, 0, 0)])
async def test_small_sites_hide_a_few_missing_values_between_them(gaps, sites_of):
    sites = sites_of("abcd")
    for seed, (name, count) in enumerate(zip("abcd", gaps, strict=True)):
        bmi = np.random.default_rng(seed + 9).normal(25, 3, 50)
        bmi[:count] = np.nan
        sites.tables[name] = patients(seed, 50).assign(bmi=bmi)
    await sites.start()
    await sites.ask("first", formula="cost ~ age + days", **PLAIN)
    second = await sites.ask("second", formula="cost ~ age + days + bmi", **PLAIN)
    fewer = [50 - each.report.rows for each in second.outcome.agents.values()]
    # Less any one site's part, three rows for each of the four columns that the studies share.
    assert second.complete and sum(fewer) - max(fewer) >= 12 and sum(fewer) == 16
    third = await sites.ask("third", formula="cost ~ days", **PLAIN)
    assert third.complete and third.outcome.rows_used == 200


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
