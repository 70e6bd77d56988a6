"""`peer.fit`: a whole network in this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from peer.api.result import Result
from peer.api.tables import SITE, TARGET, as_sources, as_table, is_table, usual_target, with_column
from peer.data.columns import Columns
from peer.data.formats.opening import is_path
from peer.data.sources import header_of, listed
from peer.data.values import key
from peer.errors import BaygoError
from peer.models.neural.job import is_job
from peer.models.neural.store import is_dataset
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
    factory: Any = None,
    **settings: Any,
) -> Result:
    """Learn as `baygo simulate` does. It needs no event loop, so it works inside one too.

    `data` is a table, path, array or data set; or one a site, in a list or by id in a mapping.
    `target` and `site` are names of columns, or the values. `factory` is a `Job`, or makes a torch
    module or an `EvidenceModel`. The other settings are the command's options. Raises BaygoError.
    """
    if isinstance(target, list | tuple) and _names_columns(data, target):
        target = ",".join(target)
    if target is not None and not isinstance(target, str):
        data = as_table((data, target))
        target = usual_target(data)
    if site is not None and not isinstance(site, str):
        data, site, target = with_column(as_table(data), SITE, site), SITE, target or TARGET
    sources = as_sources(data)
    given = listed(sources)
    unnamed = target is None and not settings.get("formula")
    target = usual_target(given[0]) if unnamed else target
    if (
        model is None
        and (callable(factory) or is_job(factory))
        and not hasattr(factory, "evidence")
    ):
        maker = getattr(factory, "module", factory)
        model = f"{getattr(maker, '__module__', 'job')}:{getattr(maker, '__name__', 'factory')}"
    named = features if features is None or isinstance(features, str) else tuple(features)
    options = {"target": target, "features": named, "site": site, "model": model, **settings}
    given_settings = parse({name: value for name, value in options.items() if value is not None})
    if test is not None and not is_table(test):
        test = (
            test
            if is_dataset(test) and not isinstance(given[0], dict)
            else as_table(test, _array_names(given[0], target, site))
        )
    plan, history = plan_network(given_settings, sources, test, factory), History()
    claim_folders(plan)
    outcome = Simulation(plan).run(history.record)
    # Where a job has failed at some sites, the others' result is still of use.
    has_failures = plan.study.model.needs_torch and outcome.problems
    is_stuck = not outcome.rows_used if has_failures else outcome.ending is Ending.STUCK
    if is_stuck or outcome.ending is Ending.TIMEOUT:
        raise BaygoError(outcome.shortfall())
    result = Result.of(outcome, history)
    if plan.run.out:
        result.save(plan.run.out)
    return result


def describe(data: Any, by: str | None = None, **settings: Any) -> Result:
    """As `baygo describe`. The result prints its tables, and has their figures in `description`."""
    return fit(data, model="describe", by=by, **settings)


def _names_columns(data: Any, target: Sequence[Any]) -> bool:
    """A list of words may be the rows' classes, or the names of several targets."""
    if not (target and all(isinstance(each, str) for each in target)):
        return False
    first = listed(as_sources(data))[0]
    return is_path(first) or {*map(key, target)} <= {*map(key, header_of(first, Columns()))}


def _array_names(table: Any, target: str | None, site: str | None) -> list[str] | None:
    others = (target, *(target or "").split(","), site)
    return [name for name in table if name not in others] if isinstance(table, dict) else None
