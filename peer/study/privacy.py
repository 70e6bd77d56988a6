"""Whether a study's totals are open or masked. It follows from the settings, before any record."""

from __future__ import annotations

from typing import Literal

from peer.catalogue import MODELS, PROVISIONAL_MODEL, algorithm_class, model_class, names_code
from peer.study.settings import Settings
from peer.totals.masking.sites import FEWEST_SITES


def resolve(settings: Settings, sites: int) -> Literal["open", "masked"]:
    """For a new study on so many separate agents."""
    learning = settings.learning
    if learning.privacy in ("open", "masked"):
        return learning.privacy
    name = learning.model or PROVISIONAL_MODEL
    if sites < FEWEST_SITES or settings.is_streaming or not (name in MODELS or names_code(name)):
        return "open"
    algorithm = algorithm_class(learning.algorithm).model_construct()
    return "masked" if algorithm.ends_in_totals(model_class(name).model_construct()) else "open"


def of_network(settings: Settings) -> Literal["open", "masked"]:
    """A file without the key is open: its agents may have published their records already."""
    given = settings.learning.privacy is not None
    return resolve(settings, len(settings.network.members)) if given else "open"


def pinned(settings: Settings) -> Settings:
    """Of a network file, with an `auto` settled before its members change or are deployed."""
    if settings.learning.privacy != "auto":
        return settings
    sites = settings.network.members or settings.sites.agents or ()
    # Where only the data says how many sites there are, masks wait for enough of them.
    count = sites if isinstance(sites, int) else len(sites) or FEWEST_SITES
    return settings | {"privacy": resolve(settings, count)}
