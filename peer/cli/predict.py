from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from peer.cli.options import (
    check_new,
    insecure_option,
    json_option,
    live_network,
    names_network,
    study_option,
    table_options,
)
from peer.errors import BaygoError

if TYPE_CHECKING:
    from peer.models.predictions import Answer


@click.command("predict")
@click.argument("result", type=click.Path(path_type=Path))
@click.argument("new_data")
@click.option("--id", "name", help="Whose posterior to use. Default: the best informed agent's.")
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.95,
    help="The probability of the intervals. Default: 0.95.",
)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="A new file to write.")
@click.option("--force", is_flag=True, help="Replace the file that --out names.")
@click.option("--model", metavar="MODULE:FACTORY", help="The code of your own model.")
@table_options
@study_option
@insecure_option
@json_option
def command(
    result: Path,
    new_data: str,
    name: str | None,
    level: float,
    out: Path | None,
    force: bool,
    model: str | None,
    study: str,
    insecure: bool | None,
    as_json: bool,
    **reading: str | None,
) -> None:
    """Predict each row of NEW_DATA, with an interval or the probability of each class.

    RESULT is the folder that --out named, its result.json, or one of its posteriors. With a
    network file in its place, the running agent that --id names is asked.
    """
    from peer.report.predictions import write_csv, write_json
    from peer.report.progress import reading_bar
    from peer.report.terminal import printable
    from peer.storage import write_atomically, writing
    from peer.study.results import load_posterior

    if out:
        check_new(out, force)
    if out and out.exists() and Path(new_data).exists() and out.samefile(new_data):
        raise BaygoError(f"the predictions would replace {new_data}: give --out another name")
    with reading_bar():
        if names_network(result):
            answer = _ask(result, name, study, new_data, level, insecure, reading)
        else:
            saved = load_posterior(result, name).with_model(model)
            answer = saved.predict(new_data, level, **reading)

    def write(stream: IO[str]) -> None:
        write_json(answer, level, stream) if as_json else write_csv(answer, stream)

    if out:
        write(text := io.StringIO())
        with writing(out):
            write_atomically(out, text.getvalue().encode(), 0o644)
    else:
        write(sys.stdout)
    for note in answer.notes:
        click.echo(printable(note), err=True)
    for problem in answer.problems:
        click.echo(printable(f"Not complete: {problem.removesuffix('.')}."), err=True)
    if answer.missing:
        lacking = ", ".join(answer.missing)[:1000]
        click.echo(printable(f"Not complete: the posterior lacks the data of {lacking}."), err=True)


def _ask(
    path: Path,
    name: str | None,
    study: str,
    new_data: str,
    level: float,
    insecure: bool | None,
    reading: dict[str, str | None],
) -> Answer:
    import asyncio

    from peer.data.sources import read_rows
    from peer.models.predictions import input_columns
    from peer.runtime.client import Client

    network = live_network(str(path), insecure)
    if name is None:
        raise BaygoError(f"say which agent to ask, with --id: {', '.join(network.members)[:500]}")
    client = Client(network, name, study)
    columns = input_columns(asyncio.run(client.columns()))
    rows, usable = read_rows(new_data, columns.for_another_table(**reading))
    return asyncio.run(client.predict(rows, level)).over(usable)
