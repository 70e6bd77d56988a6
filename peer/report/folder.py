"""What `--out` holds when a run has ended."""

from __future__ import annotations

from pathlib import Path

from peer.report.history import History
from peer.report.page import report_page
from peer.report.records import records_csv, records_of
from peer.storage import write_atomically
from peer.study.outcome import Outcome
from peer.study.results import COEFFICIENTS, REPORT, save_outcome


def save_run(outcome: Outcome, history: History, folder: Path) -> None:
    """Into a folder that has been claimed. Raises OSError."""
    save_outcome(outcome, folder)
    if (best := outcome.best_informed) and best.posterior and best.posterior.estimates():
        text = records_csv(records_of(best.posterior))
        write_atomically(folder / COEFFICIENTS, text.encode(), 0o644)
    reports = {name: agent.report for name, agent in outcome.agents.items()}
    history.record(outcome.seconds, reports, last=True)
    write_atomically(folder / REPORT, report_page(outcome, history).encode(), 0o644)
