"""What was learned, to read, predict with, save and load."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from peer.api.tables import as_table
from peer.errors import BaygoError
from peer.export.files import export
from peer.models.inference import fit_measures, validation_json
from peer.models.posterior import Estimate
from peer.models.predictions import Answer, input_columns
from peer.report.folder import save_run
from peer.report.history import History
from peer.report.records import Record, records_csv, records_of
from peer.report.terminal import console, print_estimates, print_summaries, printable
from peer.storage import write_atomically, writing
from peer.study.comparison import Comparison, compare
from peer.study.outcome import Outcome
from peer.study.results import (
    SavedPosterior,
    claim_folder,
    load_posterior,
    posterior_of,
    save_posterior,
)


@dataclass(frozen=True, repr=False)
class Result:
    """One agent's posterior. `outcome` has the whole run, if this came from `fit`."""

    saved: SavedPosterior
    outcome: Outcome | None = None
    _history: History | None = None

    @classmethod
    def of(cls, outcome: Outcome, history: History) -> Result:
        return cls(posterior_of(outcome), outcome, history)

    @property
    def estimates(self) -> dict[str, Estimate]:
        """The coefficients by name, in the data's units. A neural model has none to read."""
        return dict(self.saved.posterior.estimates())

    @property
    def description(self) -> dict[str, Any]:
        """Of `describe`: `overall`, `groups` and `sites`, as in the result's JSON."""
        return self._summary("description", "describe")

    @property
    def survival(self) -> dict[str, Any]:
        """Of `kaplan-meier`: the curves `overall` and of the `groups`, as in the result's JSON."""
        return self._summary("survival", "kaplan-meier")

    def _summary(self, key: str, model: str) -> dict[str, Any]:
        if key not in (content := getattr(self.saved.posterior, "content", {})):
            raise BaygoError(f"only a complete result of the model {model} has a {key}")
        return dict(content[key])

    @property
    def log_likelihood(self) -> float | None:
        """Of a regression, with its constants. None under a quasi-likelihood."""
        return fit_measures(self.saved.posterior)["log_likelihood"]

    @property
    def aic(self) -> float | None:
        return fit_measures(self.saved.posterior)["aic"]

    @property
    def validation(self) -> dict[str, Any]:
        """The AUC and the calibration, as in the result's JSON. Empty unless asked for."""
        return validation_json(self.saved.posterior)

    def compare(self, other: Result) -> Comparison:
        """The likelihood-ratio or F test of two nested regressions of the same rows."""
        return compare(self.saved, other.saved)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas data frame: the coefficients by term, or the descriptive table or the curves."""
        try:
            pandas = import_module("pandas")
        except ImportError:
            raise BaygoError("a data frame needs pandas: install it, or use `to_csv`") from None
        frame = pandas.DataFrame(self._records(level))
        return frame.set_index("term") if "term" in frame else frame

    def to_csv(self, path: str | PathLike[str] | None = None, level: float = 0.95) -> str:
        """The same table as text, which is also written to `path` if that is given."""
        text = records_csv(self._records(level))
        if path is not None:
            with writing(Path(path)):
                write_atomically(Path(path).expanduser(), text.encode(), 0o644)
        return text

    def _records(self, level: float) -> list[Record]:
        if not 0 < level < 1:
            raise BaygoError(f"the level must be between 0 and 1, not {level}")
        if not (records := records_of(self.saved.posterior, level)):
            raise BaygoError("this result has no coefficients to make a table of")
        return records

    @property
    def complete(self) -> bool:
        return (
            self.outcome.complete if self.outcome else not self.saved.missing + self.saved.problems
        )

    @property
    def notes(self) -> list[str]:
        """Such as the model chosen, columns dropped, or a feature that separates the target."""
        told = self.outcome or self.saved
        return [*told.notes, *told.problems]

    def at(self, agent: str) -> Result:
        """The posterior of another agent, for the algorithms in which they differ."""
        if self.outcome is None:
            raise BaygoError("this is one agent's posterior: `load` takes the id of another")
        return replace(self, saved=posterior_of(self.outcome, agent))

    def predict(self, data: Any, level: float = 0.95, **reading: Any) -> Answer:
        """For each row of a table, a file, or an array with the features in their order.

        `decimal`, `missing`, `encoding` and `names` say how the table is written, as in `fit`.
        """
        if self.saved.columns.lazy:
            return self.saved.predict(data, level)
        features = input_columns(self.saved.columns, self.saved.posterior).features
        features = None if self.saved.columns.formula else features
        return self.saved.predict(as_table(data, features), level, **reading)

    def save(self, path: str | PathLike[str]) -> None:
        """To a folder, as `--out` does; or this posterior alone, to a `.safetensors` file."""
        path = Path(path).expanduser()
        with writing(path):
            if path.suffix == ".safetensors":
                save_posterior(self.saved, path)
            elif self.outcome is None or self._history is None:
                raise BaygoError("one agent's posterior is saved to a file named *.safetensors")
            else:
                claim_folder(self.outcome.plan, path)
                save_run(self.outcome, self._history, path)

    def export(self, path: str | PathLike[str], example: Any = None) -> list[str]:
        """To `*.onnx`, or as a `state_dict` to `*.safetensors`. Returns notes on the file.

        ONNX needs an `example`, such as `predict` takes, if a job's inputs have no fixed shape.
        """
        return export(self.saved, Path(path).expanduser(), example)

    def __repr__(self) -> str:
        out, state = console(), "complete" if self.complete else "not complete"
        state += f": {self.outcome.coverage()}" if self.outcome else ""
        target = self.saved.columns.target
        with out.capture() as captured:
            subject = target or self.saved.columns.formula
            out.print(f"The posterior for {subject}, {state}" if subject else f"The rows, {state}")
            print_summaries(self.saved.posterior, out)
            print_estimates(target, self.saved.posterior, out)
            out.print(*map(printable, self.notes), sep="\n")
        return captured.get().rstrip()


def load(
    path: str | PathLike[str],
    agent: str | None = None,
    *,
    factory: Any = None,
) -> Result:
    """From what `--out` or `Result.save` wrote. Your own model needs its `factory` to predict."""
    return Result(load_posterior(Path(path).expanduser(), agent).with_model(factory))
