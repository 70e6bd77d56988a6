"""BayGO: peer-to-peer Bayesian learning. Names are imported on first use, to keep starts quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peer.api.embedding import LiveAgent, serve
    from peer.api.fitting import describe, fit
    from peer.api.result import Result, load
    from peer.api.studies import Studies, connect
    from peer.data.images import ImageFolder
    from peer.errors import BaygoError
    from peer.models.neural.job import Job
    from peer.models.posterior import Estimate
    from peer.models.predictions import Answer
    from peer.study.comparison import Comparison

__all__ = [
    "Answer",
    "BaygoError",
    "Comparison",
    "Estimate",
    "ImageFolder",
    "Job",
    "LiveAgent",
    "Result",
    "Studies",
    "connect",
    "describe",
    "fit",
    "load",
    "serve",
]

_HOMES = {
    "Answer": "models.predictions",
    "BaygoError": "errors",
    "Comparison": "study.comparison",
    "Estimate": "models.posterior",
    "ImageFolder": "data.images",
    "Job": "models.neural.job",
    "LiveAgent": "api.embedding",
    "Result": "api.result",
    "Studies": "api.studies",
    "connect": "api.studies",
    "describe": "api.fitting",
    "fit": "api.fitting",
    "load": "api.result",
    "serve": "api.embedding",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'peer' has no attribute {name!r}")
        return getattr(import_module(f"peer.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
