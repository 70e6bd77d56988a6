"""What the rule asks of a module beside training: scores, and its last layer on a given body."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from math import prod

import numpy as np
import torch

from peer.beliefs.meanfield import PRECISIONS, MeanField
from peer.beliefs.parcel import InvalidParcel
from peer.beliefs.tempered import Tempered
from peer.data.rows import Rows
from peer.models.neural.encoding import Inputs, Scaler
from peer.models.neural.job import blaming
from peer.models.neural.last_layer.features import BATCH, Features, LinearLayer
from peer.models.neural.last_layer.fit import LastLayer
from peer.models.neural.last_layer.stages import LastLayerFit
from peer.models.neural.last_layer.subspace import Subspace
from peer.models.neural.objective import Objective
from peer.models.neural.posterior import NeuralPosterior
from peer.models.neural.training import TemperedTrainer
from peer.models.neural.validation import ScoreSums

_LARGEST_LOSS = 1e30
# Reading lazy rows may cost more than scoring them, so up to this many of their inputs are kept.
_KEPT_NUMBERS = 1 << 22


@dataclass(frozen=True)
class RefitOptions:
    """`prior_variance` and `about_start` are the user's, and hold under a frozen body alone."""

    is_on: bool
    prior_variance: float | None
    about_start: bool
    noise: float | None


class Refitting:
    """It borrows the trainer's module, whose weights each round sets anew."""

    def __init__(self, trainer: TemperedTrainer, options: RefitOptions) -> None:
        self._trainer, self._options = trainer, options
        model = trainer.load(trainer.prior())
        layers = LinearLayer.all_of(model, trainer.encoding.outputs)
        # A loss of the user's own is no known likelihood.
        is_on = options.is_on and model.job.loss is None
        self._layers = {each.name: each for each in layers if is_on}
        self._features: tuple[object, Features] | None = None
        self._scored: dict[object, Inputs] = {}  # the batches of the last scoring

    def last_layer(self, rows: Rows, scaler: Scaler) -> LinearLayer | None:
        given = scaler.inputs(rows[:2]), bool(scaler.encoding.classes)
        return next((each for each in self._layers.values() if each.is_last(*given)), None)

    @torch.no_grad()
    def scores(self, belief: Tempered, scaler: Scaler, rows: Rows, held: np.ndarray) -> ScoreSums:
        """On the rows at the positions `held`, and on as many others. Numbers are standardised."""
        # With this noise, a row's loss is the mean of its targets' squared errors.
        objective = Objective(self._trainer.load(belief), scaler.encoding.outputs / 2)
        earlier, self._scored = self._scored, {}
        keeps = rows.store and 0 < 2 * len(held) * prod(scaler.encoding.shape) <= _KEPT_NUMBERS

        def inputs_at(positions: np.ndarray) -> Inputs:
            key = rows.store, positions.tobytes()
            inputs = earlier[key] if key in earlier else scaler.inputs(rows[positions])
            if keeps:
                self._scored[key] = deepcopy(inputs)  # a module may change its inputs
            return inputs

        def sums(positions: np.ndarray) -> tuple[int, float, float]:
            loss = measure = 0.0
            for at in range(0, len(positions), BATCH):
                part = positions[at : at + BATCH]
                inputs, targets = inputs_at(part), scaler.targets(rows[part])
                with blaming("the model"):
                    found = objective.model.outputs(inputs)
                    loss += float(objective.of_outputs(found, targets).sum())
                outputs = found.numpy(force=True)
                if scaler.encoding.classes:
                    measure += (outputs.argmax(1) == targets).sum()
                else:
                    errors = (outputs - targets.reshape(outputs.shape)) * scaler.target_scale
                    measure += np.square(errors).mean(1).sum()
            return len(positions), loss, measure

        others = np.setdiff1d(held - 1, [-1, *held])
        found = np.nan_to_num([*sums(others)[:2], *sums(held)], nan=_LARGEST_LOSS)
        return ScoreSums(*found.clip(-_LARGEST_LOSS, _LARGEST_LOSS).tolist())

    def computation(
        self,
        name: str,
        subspace: Subspace,
        body: Tempered,
        scaler: Scaler,
        total_rows: int,
        min_rows: int,
        rows_needed: int,
        rows: Callable[[], Rows],
    ) -> LastLayerFit:
        """`rows` gives the site's own. Raises InvalidParcel."""
        layer = self._layers.get(name)
        if layer is None or layer.module.in_features != subspace.width:
            raise InvalidParcel("the model has no such last layer")
        self._trainer.load(body)
        options, is_frozen = self._options, layer.is_all_that_is_trained
        is_pretrained = any(width != 1 for width in body.blocks.widths)
        # A frozen body's features hold for as long as the inputs' scales and its moments do.
        inputs = slice(-scaler.encoding.target_scales)
        scales = scaler.centre[inputs].tobytes() + scaler.scale[inputs].tobytes()
        key = scales + body.statistics[:-2].tobytes() if is_frozen else object()

        def features() -> Features:
            if self._features is None or self._features[0] != key:
                self._features = key, Features(layer.module.in_features)
            if (own := self._features[1]).rows < len(rows()):
                self._trainer.load(body)
                own.extend(layer, scaler, rows())
            return own

        return LastLayerFit(
            name,
            layer.weights() * (options.about_start or is_pretrained or not is_frozen),
            subspace,
            layer.module.bias is not None,
            is_frozen,
            scaler,
            total_rows,
            min_rows,
            rows_needed,
            options.prior_variance if is_frozen else None,
            options.noise,
            features,
            cache(lambda: scaler.targets(rows())),
        )

    def drop_features(self, lasting: bool) -> None:
        """A frozen body's features stay valid, so they go only with `lasting`."""
        if self._features and (lasting or not isinstance(self._features[0], bytes)):
            self._features = None

    def posterior(
        self, body: Tempered, scaler: Scaler, layer: LastLayer, weights: np.ndarray
    ) -> NeuralPosterior:
        """The body's, with these `weights` in its last layer."""
        found, spans = self._trainer.posterior(body, scaler), self._layers[layer.name].spans()

        def expand() -> MeanField:
            belief, precision = found.belief, layer.mean_field().clip(*PRECISIONS)
            for span, columns in zip(spans, (slice(-1), slice(-1, None)), strict=False):
                belief.mean[span] = weights[:, columns].ravel()
                belief.precision[span] = precision[:, columns].ravel()
            return belief

        return replace(found, expand=expand, last_layer=layer)
