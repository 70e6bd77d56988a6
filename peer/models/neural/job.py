"""A training job: the user's module, and whatever else of the training is theirs. Free of torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from peer.errors import BaygoError, Terminated


@dataclass(frozen=True)
class Job:
    """Any object with these attributes will do in its place. Only `module` is needed."""

    # Makes the torch module: module(), or module(shape of one row, number of outputs).
    module: Callable[..., Any]
    # Makes a site's map-style data set: dataset(source), or dataset(source, training).
    dataset: Callable[..., Any] | None = None
    # From a list of the data set's items to a batch, as a DataLoader's `collate_fn`.
    collate: Callable[[list[Any]], Any] | None = None
    # loss(outputs, targets), one value for each row.
    loss: Callable[[Any, Any], Any] | None = None
    # optimiser(parameters), a torch optimiser.
    optimiser: Callable[[list[Any]], Any] | None = None
    # By name, score(predictions, targets) of all the test rows, as numpy arrays.
    scores: Mapping[str, Callable[[Any, Any], float]] | None = None

    def __post_init__(self) -> None:
        if hasattr(self.module, "state_dict") and not isinstance(self.module, type):
            raise BaygoError(
                "a job's `module` is a function or class that makes the module, so that each "
                "site gets its own, from the same seed"
            )
        if not isinstance(self.scores or {}, Mapping):
            raise BaygoError("a job's `scores` is a dict of names and functions")
        if "rows" in (self.scores or {}):
            raise BaygoError("`rows` counts the test rows: give the job's score another name")
        parts = vars(self) | {"scores": None} | dict(self.scores or {})
        for name, part in parts.items():
            if not callable(part) and (part is not None or name == "module"):
                raise BaygoError(f"a job's `{name}` must be a function, not {part!r:.80}")

    @classmethod
    def of(cls, code: Any) -> Job:
        """Of a job, of an object or class with its attributes, or of a module's bare factory."""
        if not is_job(code):
            return cls(code)
        with blaming("the job's class"):
            made = code() if isinstance(code, type) else code
        parts: dict[str, Any] = {each.name: getattr(made, each.name, None) for each in fields(cls)}
        return cls(**parts)


def is_job(code: Any) -> bool:
    return hasattr(code, "module")


def required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return sum(each.default is each.empty for each in named)


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def without_exit() -> Iterator[None]:
    """Around the user's own code: a `sys.exit` there, as argparse makes, is just an error."""
    try:
        yield
    except Terminated:
        raise
    except SystemExit as stop:
        raise RuntimeError(f"it called sys.exit({stop.code!r})") from stop


@contextmanager
def blaming(part: str) -> Iterator[None]:
    """Around the user's own code: what it raises becomes a message that names the part."""
    try:
        with without_exit():
            yield
    except BaygoError:
        raise
    except Exception as error:
        raise BaygoError(f"{part} failed: {cause_of(error)}") from error
