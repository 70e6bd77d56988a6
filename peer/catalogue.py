"""The one table of models and algorithms. A module is imported only when its name is used."""

from pkgutil import resolve_name
from typing import Any

MODELS = {
    "linear": "peer.models.linear:LinearRegression",
    "logistic": "peer.models.likelihoods.logistic:LogisticRegression",
    "poisson": "peer.models.likelihoods.poisson:PoissonRegression",
    "gamma": "peer.models.likelihoods.gamma:GammaRegression",
    "cox": "peer.models.survival.cox:CoxRegression",
    "kaplan-meier": "peer.models.survival.curves:KaplanMeier",
    "describe": "peer.models.descriptive.table:DescriptiveTable",
    "discrete": "peer.models.discrete:DiscreteModel",
    "mlp": "peer.models.neural.model:Neural",
}
# Stands in for a model that the rows have yet to choose: like any that a table calls for, it is
# made of totals.
PROVISIONAL_MODEL = "linear"
ALGORITHMS = {
    "baygo": "peer.algorithms.baygo:Baygo",
    "baygo-paper": "peer.algorithms.paper:BaygoPaper",
    "uniform": "peer.algorithms.paper:Uniform",
    "alone": "peer.algorithms.paper:Alone",
    "centralised": "peer.algorithms.paper:Centralised",
    "diffusion": "peer.algorithms.heterogeneous.diffusion:Diffusion",
    "multitask": "peer.algorithms.heterogeneous.multitask:Multitask",
    "subspace": "peer.algorithms.heterogeneous.subspace:Subspace",
    "dif-maml": "peer.algorithms.heterogeneous.dif_maml:DifMaml",
    "social": "peer.algorithms.heterogeneous.social_learning:Social",
}


def names_code(name: str) -> bool:
    """Whether a model's name has the form module:factory, and so stands for the user's own code."""
    return ":" in name


def model_class(name: str) -> Any:
    """A torch module of the user's is trained as `mlp` is."""
    return resolve_name(MODELS["mlp" if names_code(name) else name])


def algorithm_class(name: str) -> Any:
    return resolve_name(ALGORITHMS[name])
