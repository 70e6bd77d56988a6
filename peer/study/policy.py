"""Which studies a site approves without asking its officer."""

from __future__ import annotations

import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from peer.catalogue import PROVISIONAL_MODEL
from peer.data.values import key
from peer.errors import BaygoError
from peer.membership.credentials import Identity
from peer.models.choice import CHOICES
from peer.options import Names, Options
from peer.study.submission import Submission


class ApprovalRule(Options):
    """Approves a study that meets every condition given."""

    submitters: Names | None = None  # "operator", or members' ids
    data_sets: Names | None = None
    columns: Names | None = None
    models: Names | None = None
    algorithms: Names | None = None
    privacy: Literal["masked"] | None = None

    def approves(
        self, study: Submission, submitter: Identity, data_set: str, header: Collection[str]
    ) -> bool:
        learning = study.settings.learning
        # A member that is called operator is not the operator.
        who = str(submitter) if submitter.agent in ("", "operator") else submitter.agent
        # A model that is left to the data may be any of these.
        is_named = learning.model or study.model.name != PROVISIONAL_MODEL
        named = (study.model.name,) if is_named else CHOICES
        conditions = [
            ([who], self.submitters),
            ([data_set, *study.tables.values()], self.data_sets),
            (map(key, study.columns or header), self.columns and map(key, self.columns)),
            ([*named, *study.algorithm.modules(study.model)], self.models),
            ([learning.algorithm], self.algorithms),
        ]
        met = all(allowed is None or set(used) <= set(allowed) for used, allowed in conditions)
        # --names can give any column an allowed name.
        renames = self.columns is not None and study.settings.schema.names is not None
        return met and not renames and (self.privacy is None or study.is_masked)


class _File(Options):
    approve: tuple[ApprovalRule, ...] = ()


@dataclass(frozen=True)
class Policy:
    name: str = "manual"
    rules: tuple[ApprovalRule, ...] = ()

    @classmethod
    def named(cls, name: str) -> Policy:
        """manual, all, or the path of a TOML file with an [[approve]] table for each rule."""
        if name in ("manual", "all"):
            return cls(f"--approve {name}", (ApprovalRule(),) * (name == "all"))
        try:
            keys = tomllib.loads(Path(name).expanduser().read_text(encoding="utf-8-sig"))
            return cls(Path(name).name, _File.model_validate(keys).approve)
        except OSError as error:
            problem = f"--approve takes manual, all or a file of rules: {name}: {error.strerror}"
        except ValidationError as invalid:
            first = invalid.errors()[0]
            problem = (
                f"{name}: {'.'.join(map(str, first['loc']))}: {first['msg']}. Each [[approve]] "
                f"table may have {', '.join(ApprovalRule.model_fields)}"
            )
        except (ValueError, RecursionError) as error:
            problem = f"{name} is not TOML in UTF-8: {error}"
        raise BaygoError(problem)

    def approval(
        self, study: Submission, submitter: Identity, data_set: str, header: Collection[str]
    ) -> str | None:
        """The rule that approves it, in words."""
        for number, rule in enumerate(self.rules, 1):
            if rule.approves(study, submitter, data_set, header):
                return self.name if self.name.startswith("--") else f"rule {number} of {self.name}"
        return None
