"""What is inferred from the data: the kinds of the columns, and the model if none is named."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from peer.algorithms.algorithm import Algorithm
from peer.catalogue import PROVISIONAL_MODEL, model_class
from peer.data.codings import refuse_recoded, with_codings
from peer.data.rows import Rows
from peer.data.schema import Schema
from peer.data.sources import Dataset, with_classes
from peer.data.values import key
from peer.errors import BaygoError
from peer.models.choice import choose_model, models_for_numbers, two_classes
from peer.models.descriptive.summary import DescriptiveModel
from peer.models.model import Model
from peer.models.neural.job import Job, is_job
from peer.models.neural.model import Neural
from peer.models.own import OWN, Own
from peer.models.site_effects.options import SiteOptions
from peer.study.settings import Settings
from peer.study.sources import Reader


@dataclass(frozen=True)
class Examination:
    dataset: Dataset
    schema: Schema
    model: Model


def examine(
    reader: Reader,
    algorithm: Algorithm,
    factory: Any = None,
    stays_numeric: bool = False,
    proposes: bool = False,
    separate: bool = False,
) -> Examination:
    """Reads the rows. `stays_numeric`: stored work took a target of two values for a number.

    A site that `proposes` chooses a model even where in doubt, as the sites then compare choices.
    What is found for `separate` agents goes to all of them.
    """
    if factory is not None and not (callable(factory) or is_job(factory)):
        raise BaygoError(
            f"`factory` takes a class or function for the model, or a job, not {factory!r:.80}"
        )
    settings, asked = reader.settings, reader.settings.schema
    if algorithm.vertical and asked.columns.derives:
        raise BaygoError(
            f"the sites of {algorithm.name} have different columns, so it takes no --formula, "
            "--where, --row-weights, --event or --unknown"
        )
    name, reason = implied_model(settings)
    model = model_named(name, settings, factory) if name else None
    if isinstance(model, DescriptiveModel) and not asked.settled:
        asked = model.asks(asked)
    # A file that is followed may end in half a line.
    growing = settings.streams.follow and reader.only is not None
    columns = replace(algorithm.columns(asked.columns), growing=growing)
    if separate or reader.only:
        columns = replace(columns, knots_from="totals" if reader.only else "moments")
    if model and model.needs_classes and asked.target and not asked.is_categorical(asked.target):
        columns = replace(columns, categorical=(*(columns.categorical or ()), asked.target))
    dataset, alone = reader.read(columns)
    target, batches = dataset.columns.target, [site.rows for site in dataset.sites]

    # Two values of the target are taken for one outcome, unless the user has said what it is.
    said = key(target or "") in map(key, (*(asked.categorical or ()), *asked.yes_no))
    may_classify = model is None or (model.takes_terms and model.needs_classes)
    is_open = may_classify and not (said or settings.keys.get("noise"))
    if not asked.settled and not dataset.dealt:
        refuse_recoded(dataset.sites, target if is_open else None)
    if alone:
        dataset = replace(
            dataset, sites=(with_codings(dataset.sites[0], target if is_open else None),)
        )
    is_own = _is_own(factory, model, algorithm)
    if not settings.learning.model and not is_own:
        is_final = alone and not proposes
        chosen, reason = (name, reason) if name else _choose(settings, algorithm, dataset, is_final)
        note = f"The model is {chosen}: {target or 'the outcome'} {reason}. --model overrides."
        dataset = replace(dataset, notes=(*dataset.notes, note))
        model = model or model_named(chosen, settings, factory)
    if (dataset.columns.lazy or dataset.columns.targets) and not (model and model.needs_torch):
        what = "images and data sets" if dataset.columns.lazy else "several targets"
        raise BaygoError(f"{what} need --model mlp, or a module or job of your own")
    stays_numeric |= dataset.columns.lazy  # a data set's types say which targets are classes
    if model and (model.needs_classes or _may_be_classes(model, settings, stays_numeric, batches)):
        dataset = with_classes(dataset)
    if model is None or is_own:
        if (model and model.needs_torch) or not algorithm.is_exact(Own.of({})):
            raise BaygoError("an EvidenceModel needs the algorithm baygo, and no neural `model`")
        model = Own.of({}, name=OWN, factory=factory).loaded()
    schema, model = asked.settled_as(dataset.columns), algorithm.model_for(model, settings.keys)
    _check_formula(schema, model, algorithm)
    require_knots(settings, algorithm, schema, model)
    if isinstance(model, Neural):
        notes = model.notes(schema)
        if Job.of(model.code).optimiser and not algorithm.asynchronous:
            notes.append(f"{algorithm.name} takes steps of its own, not the job's optimiser's.")
        dataset = replace(dataset, notes=(*dataset.notes, *notes))
    return Examination(dataset, schema, _for_sites(model, algorithm, settings, dataset.dealt))


def require_knots(
    settings: Settings, algorithm: Algorithm, schema: Schema, model: Model | None = None
) -> None:
    """Only a regression on fixed data can leave its knots to a total."""
    if schema.derivation.lacking_knots:
        name = implied_model(settings)[0] or PROVISIONAL_MODEL
        model = model or model_class(name).of({}, name=name)
        if settings.is_streaming or not (model.takes_terms and algorithm.is_exact(model)):
            schema.derivation.require_knots()


def _for_sites(model: Model, algorithm: Algorithm, settings: Settings, dealt: bool) -> Model:
    if isinstance(model, SiteOptions) and algorithm.is_exact(model):
        return model.model_copy(update={"dealt": dealt})
    asked = SiteOptions.of(settings.keys)
    if asked.site_effects in ("random", "fixed") or asked.cluster_errors:
        raise BaygoError(
            "--site-effects and --cluster-errors need a linear, logistic, poisson or gamma model "
            "under --algorithm baygo"
        )
    return model


def implied_model(settings: Settings) -> tuple[str | None, str]:
    """The model that is named, or that the options imply, and what about the target does."""
    formula = settings.schema.derivation.formula
    if settings.learning.model or not (formula and formula.event):
        implied = "discrete" if settings.keys.get("hypotheses") else None
        return settings.learning.model or implied, "has hypotheses"
    has_terms = (formula.variables or formula.has_dot) and not settings.keys.get("by")
    return "cox" if has_terms else "kaplan-meier", "is a time to an event"


def _check_formula(schema: Schema, model: Model, algorithm: Algorithm) -> None:
    """Any model takes derived columns. What else a formula says must not be ignored."""
    exact = algorithm.is_exact(model)
    who = f"the model {model.name}" if exact or not model.takes_terms else algorithm.name
    if odd := [role for role in schema.roles if not exact or role not in model.roles]:
        what = {"offset": "offset()", "weight": "--row-weights"}.get(odd[0], "Surv()")
        raise BaygoError(f"{who} takes no {what}")
    if schema.terms and not (exact and model.takes_terms):
        raise BaygoError(
            f"{who} takes no interactions or reference levels; a product of numbers is I(a * b)"
        )


def model_named(name: str, settings: Settings, factory: Any = None) -> Model:
    model: Model = model_class(name).of(settings.keys, name=name, factory=factory)
    return model.loaded()


def _is_own(factory: Any, named: Model | None, algorithm: Algorithm) -> bool:
    """Whether `factory` makes an `EvidenceModel`. `named` then only gives the kind of target."""
    makes_module = algorithm.vertical or (named is not None and named.needs_torch)
    return factory is not None and (hasattr(factory, "evidence") or not makes_module)


def _may_be_classes(
    model: Model, settings: Settings, stays_numeric: bool, batches: Sequence[Rows]
) -> bool:
    is_number = settings.schema.settled or settings.keys.get("noise") or stays_numeric
    return model.needs_torch and not is_number and bool(two_classes(batches))


def _choose(
    settings: Settings, algorithm: Algorithm, dataset: Dataset, alone: bool
) -> tuple[str, str]:
    if not dataset.sites:
        raise BaygoError("an agent without rows needs `model` in the network file")
    numeric = models_for_numbers(bool(settings.keys.get("noise")), algorithm.is_exact)
    batches = [site.rows for site in dataset.sites]
    return choose_model(batches, numeric, dataset.dealt, alone)
