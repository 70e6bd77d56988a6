from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

import click

from peer.cli.options import json_option


@click.command("compare")
@click.argument("results", nargs=2, type=click.Path(path_type=Path), metavar="RESULT RESULT")
@json_option
def command(results: tuple[Path, Path], as_json: bool) -> None:
    """Test whether the larger of two nested regressions fits the same rows better.

    It is a likelihood-ratio test, or an F test where the dispersion is estimated. A RESULT is the
    folder that --out named, its result.json, or one of its posteriors.
    """
    from peer.report.terminal import printable
    from peer.study.comparison import compare
    from peer.study.reports import finite
    from peer.study.results import load_posterior

    found = compare(*map(load_posterior, results))
    click.echo(json.dumps(finite(asdict(found))) if as_json else printable(str(found)))
