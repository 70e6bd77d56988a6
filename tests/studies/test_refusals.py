"""Sites that have approved one study, and then find that they run it differently."""

from itertools import count

import pytest
from torch import nn

from peer.errors import BaygoError
from peer.study.reports import Ending
from peer.study.results import posterior_of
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
        await sites.operator.submit("net", target="cost", features="age", model=model)
        outcome, _ = await sites.operator.outcome("net", True, timeout=60)
    finally:
        await sites.stop()
    assert outcome.ending is not Ending.TIMEOUT and not outcome.complete
    with pytest.raises(BaygoError, match="set up differently: initial weights"):
        posterior_of(outcome)
