"""Sites that have approved one study, and then find that they run it differently."""

from itertools import count

from torch import nn

from peer.study.reports import Ending
from tests.studies.sites import Sites

_RELEASES = count()


def unlike(shape, outputs):
    """As if each site had another release of the code."""
    layer = nn.Linear(shape[0], outputs)
    nn.init.constant_(layer.bias, next(_RELEASES))
    return layer


async def test_a_wait_for_the_result_ends_with_the_cause_when_sites_refuse_each_other(tmp_path):
    sites, model = Sites(tmp_path, "ab"), f"{__name__}:unlike"
    try:
        await sites.start(allow_modules=[model])
        result = await sites.ask("net", target="cost", features="age", model=model)
    finally:
        await sites.stop()
    assert result.outcome.ending is not Ending.TIMEOUT and not result.complete
    assert "set up differently: initial weights" in result.outcome.shortfall()
