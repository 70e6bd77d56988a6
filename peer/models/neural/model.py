"""`mlp` and torch modules of the user's own: their options and checks. It needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field

from peer.catalogue import names_code
from peer.data.images import ImageFolder
from peer.data.rows import ITEM, Labels, Rows
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.design import Layout
from peer.models.model import (
    KnownNoise,
    Minibatches,
    Model,
    NormalPrior,
    Standardising,
    check_magnitudes,
)
from peer.models.neural.architecture import Architecture, Factory, Perceptron, import_factory
from peer.models.neural.encoding import RowEncoding
from peer.models.neural.job import Job
from peer.options import split_commas

if TYPE_CHECKING:
    from peer.models.neural.pretrained import Pretrained

MOST_MLP_WEIGHTS = 200_000_000
MOST_CLASSES = 10_000
# A specification has one of these if the option `pretrained` makes any difference.
PRETRAINED_KEYS = ("pretrained weights", "frozen parts")
_PRIOR_VARIANCES = (1e-8, 1e4)

Widths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=65_536)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int) else split_commas(value)),
]


class NeuralOptions(Minibatches, Standardising):
    title, harmless = "Neural models", True

    hidden: Widths = Field((1024,), max_length=64, description="Widths of mlp's hidden layers.")
    learning_rate: float | None = Field(
        None,
        gt=0,
        le=1,
        description="A neural model's first step size. Default: from its layers and algorithm.",
    )
    local_steps: int | None = Field(
        None,
        ge=0,
        description="Gradient steps a round at the largest site; 0 turns training off. "
        "Default: from its rows.",
    )
    prior_centre: Literal["start", "zero"] | None = Field(
        None,
        description="Where a neural prior is centred: start (the default for mlp and for "
        "pretrained modules), or zero, which takes no weights for pretrained.",
    )
    pretrained: bool = Field(
        True,
        description="Turn it off to treat a module as 0.1.0 did: no weights count as pretrained, "
        "and frozen parts run in training mode.",
    )
    tempering: float = Field(
        1200.0,
        ge=1,
        le=1e6,
        description="How many times narrower, in variance, a neural posterior is than Laplace's.",
    )
    quantisation: float = Field(
        1.0,
        ge=1e-3,
        le=2,
        description="A neural payload's rounding step, in posterior sd at the default tempering.",
    )
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
        description="auto (CUDA if present), cpu, cuda or cuda:N.",
    )
    threads: int | None = Field(None, ge=1, description="Compute threads of a neural agent.")


class Neural(Model, NeuralOptions, KnownNoise, NormalPrior):
    message_mb, needs_torch = 1024, True
    cross_products = False

    @property
    def is_mlp(self) -> bool:
        return not names_code(self.name)

    @property
    def code(self) -> Factory:
        return self.factory or (
            Perceptron(self.hidden) if self.is_mlp else import_factory(self.name)
        )

    def notes(self, schema: Schema) -> list[str]:
        if Job.of(self.code).loss is None:
            return []
        offered = (
            "probabilities are the softmax of the outputs, and need not be calibrated"
            if schema.is_categorical(schema.target)
            else "sd and intervals show only how the outputs vary with the weights, with no noise"
        )
        return [f"The job's loss is no known likelihood, so {offered}."]

    def loaded(self) -> Self:
        if find_spec("torch") is None:
            raise BaygoError("neural models need torch: pip install 'baygo[neural]'")
        least, most = _PRIOR_VARIANCES
        if not least <= (self.prior_variance or 1) <= most:
            raise BaygoError(f"a neural model's --prior-variance is from {least:g} to {most:g}")
        return self

    def schema_for(self, schema: Schema, batches: Sequence[Rows]) -> Schema:
        if store := next((rows.store for rows in batches if rows.store), None):
            shapes = schema.shapes or ({ITEM: store.shape} if store.shape else {})
            folder = getattr(store, "dataset", None)
            if isinstance(folder, ImageFolder) and folder.is_plain:
                schema = schema.knowing(image_shape=folder.shape) if store.shape else schema
            elif schema.image_shape:  # an export would take its inputs for plain pixels
                raise BaygoError("your data set makes its own inputs: leave out --image-shape")
            return schema.knowing(shapes=shapes, tokens=store.holds_integers)
        arrays = {
            name: column
            for rows in batches
            for name, column in rows.features.items()
            if isinstance(column, np.ndarray) and column.ndim > 1
        }
        integers = [each.dtype.kind in "iu" and each.dtype != np.uint8 for each in arrays.values()]
        return schema.knowing(
            shapes={name: column.shape[1:] for name, column in arrays.items()} | schema.shapes,
            tokens=schema.tokens
            or (integers == [True] and not (self.may_standardise or self.is_mlp)),
        )

    def check(self, schema: Schema, rows: Rows) -> None:
        encoding, target = self.encoding(schema), rows.target
        if self.noise is not None and schema.classes:
            raise BaygoError(f"{schema.target} is categorical, so it has no --noise")
        job = Job.of(self.code)
        if self.noise is not None and (schema.targets or job.loss):
            raise BaygoError("--noise is for one numeric target, and not for a job's own loss")
        if self.learning_rate and job.optimiser:
            raise BaygoError("the job's optimiser has its own step size: leave out --learning-rate")
        if not prod(encoding.shape):
            raise BaygoError("a neural model needs at least one feature")
        if self.is_mlp and (not encoding.shape or (schema.lazy and schema.tokens)):
            raise BaygoError("mlp takes one array of floats a row: give a module of your own")
        if rows.store and rows.store.shape != encoding.shape:
            raise BaygoError(f"the rows have the shape {rows.store.shape}, not {encoding.shape}")
        if isinstance(target, Labels):
            if not 2 <= len(encoding.classes) <= MOST_CLASSES:
                raise BaygoError(
                    f"a neural model needs from 2 to {MOST_CLASSES:,} classes of {schema.target}, "
                    f"not {len(encoding.classes):,}. A lone agent takes them from `classes` in its "
                    "file"
                )
        elif target is not None and prod(target.shape[1:]) != encoding.target_scales:
            raise BaygoError(f"each row must have {encoding.target_scales} numeric targets")
        schema.check_levels(rows)
        check_magnitudes(schema, rows)
        if len(rows) and not schema.lazy:
            encoding.raw(rows[:1])
        if self.is_mlp and (size := Perceptron(self.hidden).size(encoding)) > MOST_MLP_WEIGHTS:
            raise BaygoError(f"mlp would have {size:,} weights; the limit is {MOST_MLP_WEIGHTS:,}")

    def specification(self, schema: Schema, seed: int) -> dict[str, Any]:
        architecture = self._architecture(schema, seed, "cpu")
        built, keys = architecture.build(), ("noise", "prior_variance", "prior_centre", "tempering")
        # These keys appear only when set, so that checkpoints of format 1 still match.
        unusual = {"lazy": schema.lazy, "targets": schema.targets, "own loss": bool(built.job.loss)}
        found = architecture.pretrained, built.frozen_parts
        unusual |= dict(zip(PRETRAINED_KEYS, map(bool, found), strict=True))
        return {key: getattr(self, key) for key in keys} | {
            **{key: value for key, value in unusual.items() if value},
            "standardise": architecture.encoding.standardise,
            "seed": seed,
            "shapes": schema.shapes,
            "parameter layout": built.signature,
            "initial weights": built.checksum(),
        }

    def encoding(self, schema: Schema) -> RowEncoding:
        named = () if schema.lazy else schema.features or ()
        plain = [name for name in named if name not in schema.shapes]
        return RowEncoding(
            layout=Layout.fixed(schema.of_features(plain)),
            arrays=dict(sorted(schema.shapes.items())),
            classes=schema.classes or (),
            standardise=self.may_standardise,
            tokens=schema.tokens and not plain,
            lazy=schema.lazy,
            targets=schema.targets,
        )

    def frozen_features(self, schema: Schema, seed: int) -> int:
        from peer.models.neural.last_layer.features import LinearLayer
        from peer.models.neural.last_layer.low_rank import RANK

        if isinstance(self.code, Perceptron) and self.hidden:
            return 0
        architecture = self._architecture(schema, seed, "cpu")
        layers = LinearLayer.all_of(architecture.build(), architecture.encoding.outputs)
        widths = (each.module.in_features for each in layers if each.is_all_that_is_trained)
        return min(next(widths, 0), RANK)

    def architecture(self, schema: Schema, seed: int) -> Architecture:
        """For training, on the device and the threads that the options give."""
        from peer.models.neural.device import limit_threads

        limit_threads(self.threads or 1)
        return self._architecture(schema, seed, self.device)

    def _architecture(self, schema: Schema, seed: int, device: str) -> Architecture:
        from peer.models.neural.device import choose_device

        # A loss of the user's own may depend on the targets' units.
        encoding = replace(self.encoding(schema), standardise_targets=not Job.of(self.code).loss)
        scales, reads_inputs = self._pretrained(encoding)
        if reads_inputs and self.standardise is None:
            encoding = replace(encoding, standardise=False)
        on = choose_device(device)
        return Architecture(self.name, self.code, encoding, seed, on, scales, self.pretrained)

    def _pretrained(self, encoding: RowEncoding) -> Pretrained:
        from peer.models.neural.pretrained import Pretrained

        if isinstance(self.code, Perceptron) or self.prior_centre == "zero" or not self.pretrained:
            return Pretrained()
        if (sizes := (encoding.shape, encoding.outputs, encoding.tokens)) not in self._examined:
            build = Architecture(self.name, self.code, encoding, 0).build
            self._examined[sizes] = Pretrained.of(build, encoding.tokens)
        return self._examined[sizes]

    @cached_property
    def _examined(self) -> dict[object, Pretrained]:
        return {}

    def pretrained_notes(self, schema: Schema) -> list[str]:
        if self.is_mlp and not self.factory:
            return []
        scales, reads_inputs = self._pretrained(self.encoding(schema))
        unscaled = reads_inputs and self.standardise is None
        note = (
            f"{len(scales):,} of the module's tensors are pretrained, since no random draw decides "
            f"them. Training keeps near them{', and inputs are not rescaled' * unscaled}. "
            "--prior-centre zero treats them as new."
        )
        return [note] * bool(scales)
