"""Saved results: JSON for people and programs, safetensors for predictions."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.columns import Columns
from peer.data.formats.opening import Source
from peer.data.rows import ITEM, Labels, Rows
from peer.data.schema import Schema
from peer.data.shards import digest
from peer.data.sources import header_of, read_rows
from peer.data.values import key
from peer.errors import BaygoError
from peer.file_kinds import kind_of
from peer.models.neural.fitted import FROZEN, Fitted
from peer.models.own import storable
from peer.models.posterior import Posterior, unpack_posterior
from peer.models.predictions import Answer, answer, input_columns
from peer.models.site_effects.posterior import at_new_site, with_intercepts
from peer.models.site_effects.predicting import SITE, BySite, SitePosteriors
from peer.storage import (
    FORMAT,
    file_name,
    read_parcel,
    stored_checksum,
    write_atomically,
    write_parcel,
)
from peer.study.files import plain
from peer.study.reports import Ending

if TYPE_CHECKING:
    from peer.study.outcome import Outcome
    from peer.study.plan import Plan

RESULT, REPORT, POSTERIORS, _CLAIM = "result.json", "report.html", "posteriors", "run.json"
COEFFICIENTS = "coefficients.csv"
_HISTORY_OWNER = ".out"

# What may differ when a run is resumed: it does not change what is being learned.
_MAY_DIFFER = {
    *("data", "test", "site", "agents", "split", "graph", "members", "edges", "removed"),
    *("decimal", "missing", "encoding", "names"),
    *("out", "timeout", "rounds", "until_accuracy", "threads", "max_message_mb", "selection"),
    *("site_effects", "cluster_errors"),
    *("insecure", "credentials", "follow", "feed", "device"),
    *("local_steps", "learning_rate", "quantisation", "history", "history_every", "history_of"),
}
_DEFAULTS_OF_FORMAT_1 = {"pretrained": False, "standardise": True}


@dataclass(frozen=True)
class SavedPosterior:
    posterior: Posterior
    columns: Columns
    missing: tuple[str, ...] = ()  # members whose data it lacks
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()  # why rows of some site do not count in it
    site: str | None = None  # the column that named the sites, if they have intercepts
    # Where no agent was chosen, `posterior` is for a new site, and these are the known ones'.
    sites: SitePosteriors = field(default_factory=dict)

    @classmethod
    def of(cls, posterior: Posterior, schema: Schema, missing: tuple[str, ...]) -> SavedPosterior:
        site = schema.site if with_intercepts(posterior) else None
        return cls(posterior, replace(schema.columns, site=None), missing, site=site)

    def for_any_site(self, sites: SitePosteriors) -> SavedPosterior:
        if not with_intercepts(self.posterior):
            return self
        return replace(self, posterior=at_new_site(self.posterior), sites=sites)

    def pack(self) -> Parcel:
        facts = {"columns": asdict(self.columns), "missing": list(self.missing)}
        facts |= {"problems": list(self.problems)} if self.problems else {}
        facts |= {"site": self.site} if self.site else {}
        return storable(self.posterior).under("posterior") | Parcel(facts)

    def without_frozen(self) -> SavedPosterior:
        if isinstance(self.posterior, Fitted):
            return replace(self, posterior=self.posterior.without_frozen())
        return self

    def with_model(self, factory: Callable[..., Any] | str | None) -> SavedPosterior:
        """With the code of a user's own model, which a file is not trusted to name."""
        if factory is None:
            return self
        if (give := getattr(self.posterior, "with_factory", None)) is None:
            raise BaygoError("this result holds all of its model, so it takes no --model")
        return replace(self, posterior=give(factory))

    def predict(self, source: Source, level: float = 0.95, **reading: Any) -> Answer:
        if self.columns.lazy:
            return self._predict_lazily(source, level)
        columns = input_columns(self.columns, self.posterior)
        rows, usable = read_rows(source, columns := columns.for_another_table(**reading))
        posterior, notes = self.posterior, self.notes
        if self.sites:
            positions = self._sites_of(source, columns, len(usable))[usable]
            posterior = BySite(posterior, self.sites)
            rows = replace(rows, roles={**rows.roles, SITE: positions})
            if count := int((positions < 0).sum()):
                by = f"a column {self.site} or " if self.site else ""
                notes += (
                    f"{count:,} of the rows are predicted as at a new site, with the spread "
                    f"between sites. Name a known site by {by}--id.",
                )
        found = answer(posterior, rows, level, self.missing).over(usable)
        return replace(found, notes=notes + found.notes, problems=self.problems)

    def _predict_lazily(self, source: Source, level: float) -> Answer:
        assert isinstance(self.posterior, Fitted)
        store = self.posterior.open(source, self.columns.target)
        rows = Rows({ITEM: np.arange(len(store.dataset))}, store=store)
        found = answer(self.posterior, rows, level, self.missing)
        notes = self.notes + store.notes + found.notes
        return replace(found, notes=notes, problems=self.problems, files=store.files())

    def _sites_of(self, source: Source, like: Columns, count: int) -> np.ndarray:
        """Each row's position among the sites, or -1."""
        positions = np.full(count, -1)
        if self.site and key(self.site) in map(key, header_of(source, like)):
            only = Columns(features=(self.site,), categorical=(self.site,), settled=True)
            only = replace(only, encoding=like.encoding, names=like.names, decimal=like.decimal)
            rows, named = read_rows(source, only)
            (column,) = rows.features.values()
            assert isinstance(column, Labels)
            positions[named] = column.positions(list(self.sites))
        return positions


def claim_folders(plan: Plan, resumes: bool = False) -> None:
    """Before a run. Only one that `resumes` from the checkpoints in `out` adds to a history."""
    out, history = plan.run.out, plan.run.history
    owner = os.fsencode(out.resolve()) if out and resumes else b""
    goes_on = bool(out and owner and (out / "state").exists())
    if history and any(history.glob("*/[0-9]*.safetensors")):
        mark = history / _HISTORY_OWNER
        if not (goes_on and mark.exists() and mark.read_bytes() == owner):
            raise BaygoError(f"{history} holds another run's history: give --history a new folder")
    if out:
        claim_folder(plan, out)
    if history:
        try:
            history.mkdir(parents=True, exist_ok=True)
            write_atomically(history / _HISTORY_OWNER, owner, 0o644)
        except OSError as error:
            raise BaygoError(f"cannot keep a history in {history}: {error.strerror}") from None


def claim_folder(plan: Plan, folder: Path) -> None:
    """Refuses a folder that holds the work of other data or another model."""
    settings = plain({k: v for k, v in plan.spelt_out().given().items() if k not in _MAY_DIFFER})
    rows = {name: digest(site.rows) for name, site in plan.sites.items()}
    claim: dict[str, Any] = {"format": FORMAT, "data": rows, **settings}
    path = folder / _CLAIM
    try:
        if path.exists():
            held = dict(json.loads(path.read_bytes()))
            if held.get("format") in range(1, FORMAT):
                unsaid = {key: each for key, each in _DEFAULTS_OF_FORMAT_1.items() if key in claim}
                held = unsaid | held | {"format": FORMAT}
            if differing := sorted(
                k for k in held.keys() | claim.keys() if held.get(k) != claim.get(k)
            ):
                raise BaygoError(
                    f"{folder} holds a run that differs in {', '.join(differing)}: give --out "
                    "another folder"
                )
            return
        refuse_foreign(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(claim, indent=1).encode(), 0o644)
    except OSError as error:
        raise BaygoError(f"cannot use {folder} for results: {error.strerror}") from None
    except (ValueError, TypeError):
        raise BaygoError(f"{path} was not written by BayGO: give --out another folder") from None


def refuse_foreign(folder: Path) -> None:
    """Refuses a folder with files of a result's names that no run has claimed."""
    written = RESULT, REPORT, COEFFICIENTS, POSTERIORS, FROZEN, "state"
    for name in () if (folder / _CLAIM).exists() else written:
        if (folder / name).exists():
            raise BaygoError(f"{folder / name} would be overwritten: give --out another folder")


def posterior_of(outcome: Outcome, agent: str | None = None) -> SavedPosterior:
    """That of `agent`, or else of the best informed."""
    study = outcome.plan.study
    if agent is not None and agent not in outcome.agents:
        raise BaygoError(f"there is no agent {agent}: they are {', '.join(outcome.agents)[:500]}")
    chosen = outcome.best_informed if agent is None else outcome.agents[agent]
    if chosen is None or chosen.posterior is None:
        has_cause = outcome.problems or outcome.ending.is_early
        cause = outcome.shortfall() if has_cause else "no site has any that it may share"
        raise BaygoError(f"no rows were used: {cause}")
    saved = SavedPosterior.of(chosen.posterior, study.schema, chosen.report.missing)
    if agent is None:
        held = {name: each.posterior for name, each in outcome.agents.items() if each.posterior}
        saved = saved.for_any_site({name: partial(held.__getitem__, name) for name in held})
    problems = [*outcome.problems, *chosen.report.shortfalls]
    is_cut_short = outcome.ending.is_early or (
        outcome.ending is Ending.ACCURACY and not outcome.complete
    )
    if is_cut_short and not (problems or saved.missing):
        problems.append("the run was stopped before its agents had settled")
    return replace(saved, problems=tuple(dict.fromkeys(problems)))


def save_outcome(outcome: Outcome, folder: Path) -> None:
    """Into a folder that has been claimed. Raises OSError."""
    (folder / POSTERIORS).mkdir(exist_ok=True)
    held = {name: each.posterior for name, each in outcome.agents.items() if each.posterior}
    modules = (each.frozen for each in held.values() if isinstance(each, Fitted))
    if frozen := next(modules, None):
        write_parcel(folder / FROZEN, Parcel(arrays=frozen))
    for name in held:
        save_posterior(posterior_of(outcome, name).without_frozen(), _posterior_path(folder, name))
    text = json.dumps({"format": FORMAT, **outcome.as_json()}, indent=1)
    write_atomically(folder / RESULT, text.encode(), 0o644)


def save_posterior(saved: SavedPosterior, path: Path) -> None:
    write_parcel(path, saved.pack())


def load_posterior(path: Path, agent: str | None = None) -> SavedPosterior:
    """From a posterior's file, or from a result: that of `agent`, or else of the best informed."""
    notes: tuple[str, ...] = ()
    files: dict[str, Path] = {}
    try:
        if path.is_dir() or path.suffix.lower() == ".json":
            path, notes, files = _choose(path / RESULT if path.is_dir() else path, agent)
        elif agent is not None:
            raise BaygoError(f"{path} holds one posterior, so there is no agent to choose")
        parcel, folder = read_parcel(path), path.absolute().parent
        if "posterior.frozen" in parcel.facts and folder.name == POSTERIORS:
            with suppress(FileNotFoundError):  # a result from running agents has none
                parcel = read_parcel(folder.parent / FROZEN).under("posterior.constant") | parcel
        columns = Columns.from_json(parcel.fact("columns", dict))
        posterior = unpack_posterior(parcel.part("posterior"))
        problems = parcel.names("problems") if "problems" in parcel.facts else ()
        site = parcel.fact("site", str) if "site" in parcel.facts else None
        saved = SavedPosterior(posterior, columns, parcel.names("missing"), notes, problems, site)
        sites = {name: partial(_posterior_in, file) for name, file in files.items()}
        return saved.for_any_site(sites) if sites and agent is None else saved
    except OSError as error:
        problem = error.strerror or str(error)
        if not (path.is_dir() and isinstance(error, FileNotFoundError)):
            raise BaygoError(f"cannot read {error.filename or path}: {problem}") from None
    except InvalidParcel as error:
        problem = str(error)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        problem = "it is damaged"
    problem = f"it is {kind}" if (kind := kind_of(path)) else problem
    raise BaygoError(
        f"{path} is not a result, and not a saved posterior: {problem}. Give the folder that --out "
        f"named, its {RESULT}, or a file in its {POSTERIORS}/"
    )


def _posterior_in(path: Path) -> Posterior:
    return load_posterior(path).posterior


def _choose(result: Path, agent: str | None) -> tuple[Path, tuple[str, ...], dict[str, Path]]:
    """The posterior's file, a note if another agent's has other estimates, and all their files."""
    whole = json.loads(result.read_bytes())
    ranks = {each["id"]: (len(each["missing"]), -(each["rows"] or 0)) for each in whole["agents"]}
    if agent is not None and agent not in ranks:
        raise BaygoError(f"{result} has no agent {agent}: it has {', '.join(ranks)[:500]}")
    names = sorted(ranks, key=lambda name: ranks[name]) if agent is None else [agent]
    files = {n: file for n in names if (file := _posterior_path(result.parent, n)).exists()}
    if (chosen := next(iter(files), None)) is None:
        whose = f" of {agent}" if agent else ""
        raise BaygoError(f"{result.parent / POSTERIORS} holds no posterior{whose}")
    estimates = [each["coefficients"] for each in whole["agents"]]
    alike = estimates[0] and all(each == estimates[0] for each in estimates)
    alike = alike or len(set(map(stored_checksum, files.values()))) == 1
    note = f"This is the posterior of {chosen}. The agents' differ: --id chooses another."
    return files[chosen], () if alike else (note,), files


def _posterior_path(folder: Path, agent: str) -> Path:
    return folder / POSTERIORS / file_name(agent, "{}.safetensors")
