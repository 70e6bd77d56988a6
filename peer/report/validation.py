"""The AUC and the calibration that the sites computed, as text."""

from __future__ import annotations

from collections.abc import Mapping

from peer.models.validation.scores import KINDS, Scores

NAMES = dict(zip(KINDS, ("the fit of all sites", "the fit of the other sites"), strict=True))


def validation_cells(validation: Mapping[str, Scores]) -> tuple[list[str], list[list[str]]]:
    def cells(kind: str, scores: Scores) -> list[str]:
        ends = (min(max(scores.auc + z * scores.auc_sd, 0), 1) for z in (-1.96, 1.96))
        _, observed, expected = scores.groups.sum(axis=0)
        return [
            *(NAMES[kind], f"{scores.auc:.3f}", " to ".join(f"{end:.3f}" for end in ends)),
            *(f"{scores.auc_bound:.4f}", f"{observed:,.0f}", f"{expected:,.1f}"),
        ]

    header = [
        "rows scored by",
        "AUC",
        "95% interval",
        "binning error at most",
        "events",
        "expected",
    ]
    return header, list(map(cells, validation, validation.values()))
