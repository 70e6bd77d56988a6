"""Options that were given, and that neither the model nor the algorithm has."""

from peer.algorithms.algorithm import Algorithm
from peer.catalogue import ALGORITHMS, MODELS, algorithm_class, model_class
from peer.errors import BaygoError
from peer.models.model import Model
from peer.options import flag
from peer.study.settings import COMMON, Settings, grouped


def unused_options(settings: Settings, model: Model, algorithm: Algorithm) -> list[str]:
    """A note for each harmless one. Any other is refused."""
    notes, used = [], type(model).model_fields.keys() | type(algorithm).model_fields.keys()
    for group, keys in grouped(settings.keys):
        for key in () if group in COMMON else sorted(group.of(keys).given().keys() - used):
            if not vars(group).get("harmless"):  # it is not inherited
                models = [name for name in MODELS if key in model_class(name).model_fields]
                owners = [n for n in ALGORITHMS if key in algorithm_class(n).model_fields]
                refuser = model.name if models else algorithm.name
                raise BaygoError(
                    f"{flag(key)} is for {' or '.join(models or owners)}, not {refuser}"
                )
            notes.append(
                f"{flag(key)} has no effect on this {model.name} model under {algorithm.name}."
            )
    return notes
