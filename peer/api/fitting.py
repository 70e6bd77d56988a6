"""`peer.fit`: a whole network in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from peer.api.result import Result
from peer.api.tables import SITE, TARGET, as_sources, as_table, is_table, with_column
from peer.errors import BaygoError
from peer.report.history import History
from peer.sim.simulator import Simulation
from peer.study.plan import plan_network
from peer.study.reports import Ending
from peer.study.results import claim_folders
from peer.study.settings import parse


def fit(
    data: Any,
    target: Any = None,
    *,
    features: Sequence[str] | None = None,
    site: Any = None,
    model: str | None = None,
    test: Any = None,
    factory: Callable[..., Any] | None = None,
    **settings: Any,
) -> Result:
    """Learn as `baygo simulate` does. It needs no event loop, so it works inside one too.

    `data` is a table, a path or an array; or one for each site, in a list or by id in a mapping.
    `target` and `site` are names of columns, or the values. `factory` makes a torch module or an
    `EvidenceModel`. The other settings are the command's options. Raises BaygoError.
    """
    if target is not None and not isinstance(target, str):
        data, target = (data, target), TARGET
    if site is not None and not isinstance(site, str):
        data, site, target = with_column(as_table(data), SITE, site), SITE, target or TARGET
    sources = as_sources(data)
    given = list(sources.values()) if isinstance(sources, dict) else sources
    unnamed = target is None and not settings.get("formula")
    if unnamed and isinstance(given[0], dict) and TARGET in given[0]:
        target = TARGET
    if model is None and callable(factory) and not hasattr(factory, "evidence"):
        model = f"{factory.__module__}:{getattr(factory, '__name__', 'factory')}"
    named = features if features is None or isinstance(features, str) else tuple(features)
    options = {"target": target, "features": named, "site": site, "model": model, **settings}
    given_settings = parse({key: value for key, value in options.items() if value is not None})
    if test is not None and not is_table(test):
        test = as_table(test, _array_names(given[0], target, site))
    plan, history = plan_network(given_settings, sources, test, factory), History()
    claim_folders(plan)
    outcome = Simulation(plan).run(history.record)
    if outcome.ending in (Ending.TIMEOUT, Ending.STUCK):
        raise BaygoError(outcome.shortfall())
    result = Result.of(outcome, history)
    if plan.run.out:
        result.save(plan.run.out)
    return result


def describe(data: Any, by: str | None = None, **settings: Any) -> Result:
    """As `baygo describe`. The result prints its tables, and has their figures in `description`."""
    return fit(data, model="describe", by=by, **settings)


def _array_names(table: Any, *others: str | None) -> list[str] | None:
    return [name for name in table if name not in others] if isinstance(table, dict) else None
