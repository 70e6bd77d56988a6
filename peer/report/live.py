"""The view of a run in progress: redrawn on a terminal, plain lines anywhere else."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from peer.report.figures import size
from peer.report.learning import measures_of, measures_text
from peer.report.terminal import printable, reports_table
from peer.study.outcome import Watcher
from peer.study.reports import AgentReport, is_complete

_FRAME_SECONDS = 0.1
_LINE_SECONDS = 1.0


@contextmanager
def live_view(members: Sequence[str], rounds: int | None, out: Console) -> Iterator[Watcher]:
    shown_at = -inf
    live = Live(console=out, auto_refresh=False, transient=True)

    def watch(seconds: float, reports: Mapping[str, AgentReport]) -> None:
        nonlocal shown_at
        pause = _FRAME_SECONDS if out.is_terminal else _LINE_SECONDS
        if not reports or time.monotonic() - shown_at < pause:
            return
        shown_at = time.monotonic()
        ordered = [reports[name] for name in members if name in reports]
        heard = sum(len(members) - len(report.missing) for report in ordered) / len(members) ** 2
        least, most = min(each.rounds for each in ordered), max(each.rounds for each in ordered)
        lines = [
            f"{seconds:.1f} s: {len(ordered)}/{len(members)} agents up, rounds {least} to {most}",
            f"{_stage(heard, members, reports)}, {size(sum(each.bytes for each in ordered))} sent",
            *filter(None, [measures_text(measures_of(ordered))]),
        ]
        if out.is_terminal:
            fitting = {report.id: report for report in ordered[: max(out.height - 7, 1)]}
            share = least / rounds if rounds else heard
            bar = ProgressBar(1, share, width=40, pulse=share >= 1)
            agents = reports_table(fitting, len(members), narrow=True)
            live.update(Group(agents, *map(Text, lines), bar), refresh=True)
        else:
            edges = [f"{each.id} follows {each.following}" for each in ordered if each.following]
            out.print(printable("; ".join([", ".join(lines), *edges[:4]])), soft_wrap=True)

    if out.is_terminal:
        with live:
            yield watch
    else:
        yield watch


def _stage(heard: float, members: Sequence[str], reports: Mapping[str, AgentReport]) -> str:
    if heard < 1:
        return f"{min(heard, 0.99):.0%} of the data spread"
    return "all sites heard" + ("" if is_complete(members, reports) else ", still settling")
