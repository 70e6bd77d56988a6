"""The default algorithm: gossip of each site's record, or of a network's tempered posterior."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from peer.algorithms.algorithm import Algorithm, Following
from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.masked import MaskedRule
from peer.algorithms.neural.budget import Budget
from peer.algorithms.neural.guarded_rows import GuardedRows
from peer.algorithms.neural.rule import TemperedSettings
from peer.algorithms.neural.statistics import SharedStatistics
from peer.algorithms.rule import Rule
from peer.data.rows import Site
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.descriptive.procedure import Disclosure
from peer.models.knots import finding_knots
from peer.models.model import ExactModel, Model
from peer.models.neural.model import Neural
from peer.models.validation.options import asks_validation, validated

if TYPE_CHECKING:
    from peer.study.study import Study

_BATCH, _TUNING_BATCH = 128, 32


class Baygo(Algorithm, Following):
    models, asynchronous = "any model", True

    def require(self, model: Model) -> None:
        given = model.given()
        if self.is_exact(model) and "prior_variance" in given and "noise" not in given:
            raise BaygoError("--prior-variance needs --model linear with its --noise")

    def is_exact(self, model: Model) -> bool:
        return isinstance(model, ExactModel)

    def ends_in_totals(self, model: Model) -> bool:
        return True

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        scope = f"{roster.keyring.network} {study.digest}" if study.privacy == "masked" else ""
        if isinstance(model := study.model, ExactModel):
            members = len(roster.members)
            disclosure = Disclosure(
                study.min_rows, study.masked, site.id, members, study.is_stream, site.secret
            )
            make_model, staged = partial(model.at_site, study.schema, disclosure), model.is_staged
            if asks_validation(model):
                if study.is_stream or study.guard.half_life:
                    raise BaygoError("--validation is for fixed data, not for a stream")
                make_model, staged = partial(validated, make_model, study.schema, disclosure), True
            if study.schema.derivation.lacking_knots:
                guard = None if study.masked else study.guard
                make_model, staged = partial(finding_knots, make_model, study.schema, guard), True
            if study.masked:
                expands = model.expansions > 0
                return MaskedRule(
                    make_model, site, roster, study.guard, scope, expands, disclosure.is_small
                )
            return EvidenceRule(make_model, site.rows, roster, study.guard, staged)
        assert isinstance(model, Neural)
        from peer.algorithms.neural.gossip import NeuralRule
        from peer.models.neural.last_layer.refitting import RefitOptions, Refitting
        from peer.models.neural.training import TemperedTrainer, TrainingOptions

        architecture = model.architecture(study.schema, study.seed)
        tunes = bool(architecture.pretrained)
        centre = model.prior_centre or ("start" if model.is_mlp or tunes else "zero")
        options = TrainingOptions(
            rate=model.learning_rate,
            batch=model.batch or (_TUNING_BATCH if tunes else _BATCH),
            prior_variance=model.prior_variance,
            about_zero=centre == "zero",
            tempering=model.tempering,
            noise=model.noise,
        )
        trainer = TemperedTrainer(architecture, options)
        settings = TemperedSettings(
            budget=Budget(options.batch, model.local_steps, study.rounds, trainer.exchange, tunes),
            tempering=model.tempering,
            quantisation=model.quantisation,
            seed=study.seed,
        )
        about_start = model.prior_centre == "start" or trainer.has_only_pretrained
        refit = RefitOptions(model.local_steps != 0, model.prior_variance, about_start, model.noise)
        source = GuardedRows(study.guard, trainer.encoding, site.rows[:0], site.secret)
        source.add(site.rows)
        statistics = SharedStatistics(trainer.encoding, source, roster)
        return NeuralRule(trainer, Refitting(trainer, refit), statistics, settings, scope or None)
