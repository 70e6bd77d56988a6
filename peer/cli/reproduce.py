"""`baygo reproduce`: an experiment of the papers, claim against result."""

from __future__ import annotations

import json
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peer.errors import BaygoError
from peer.experiments import registry

if TYPE_CHECKING:
    from peer.experiments.findings import Findings


@click.command("reproduce")
@click.argument("name", type=click.Choice(registry.NAMES, case_sensitive=False))
@click.option("--full", is_flag=True, help="The full setting. The quick one takes about a minute.")
@click.option(
    "--network", is_flag=True, help="Run agents over gRPC, which takes a few times as long."
)
@click.option("--seed", default=0, help="Decides the generated data and every other draw.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for the figures and their numbers. Default: reproduced/NAME.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    name: str, full: bool, network: bool, seed: int, out: Path | None, as_json: bool
) -> None:
    """Run an experiment of the papers, and set each claim against the result."""
    from peer.experiments.bench import Bench

    folder, started = out or Path("reproduced", name), time.monotonic()
    bench = Bench("full" if full else "quick", network, seed, _say)
    findings = registry.reproduce(name, bench)
    about = {"experiment": name, "setting": bench.size, "network": network, "seed": seed}
    whole = {**about, **findings.as_json(), "seconds": round(time.monotonic() - started, 1)}
    # Printed first, so that a folder which cannot be written does not cost the result.
    if as_json:
        click.echo(json.dumps(whole))
    else:
        _show(findings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps({**whole, "curves": findings.curves()}))
        _draw(findings, folder)
    except OSError as error:
        raise BaygoError(f"cannot write to {folder}: {error.strerror}") from None


def _say(progress: str) -> None:
    click.echo(progress, err=True)


def _show(findings: Findings) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("Claim", "Source", "Ours", "Holds", show_lines=True)
    for claim in findings.claims:
        verdict = "yes" if claim.holds else "NO"
        if claim.doubt:
            verdict = f"unclear ({verdict.lower()} here): {claim.doubt}"
        table.add_row(claim.claim, claim.source, claim.ours, verdict)
    Console(markup=False, highlight=False).print(table, findings.method)


def _draw(findings: Findings, folder: Path) -> None:
    from peer.experiments.figures import draw

    if find_spec("matplotlib") is None:
        _say(f"The numbers are in {folder}. For figures: pip install 'baygo[figures]'")
        return
    for chart in findings.charts:
        _say(f"Figure: {draw(chart, folder)}")
