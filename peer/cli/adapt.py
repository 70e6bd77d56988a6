"""`baygo adapt`: from a launch model and a few examples to a model for their task."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import click

from peer.cli.options import check_new, json_option, table_options
from peer.errors import BaygoError


@click.command("adapt")
@click.argument("result", type=click.Path(path_type=Path))
@click.argument("examples")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default=Path("adapted.safetensors"),
    help="A new file for the adapted model. Default: adapted.safetensors.",
)
@click.option("--force", is_flag=True, help="Replace the file that --out names.")
@click.option(
    "--steps", type=click.IntRange(1, 10_000), help="Gradient steps. Default: as in training."
)
@click.option("--id", "name", help="Whose launch model to use. Default: the best informed agent's.")
@click.option("--model", metavar="MODULE:FACTORY", help="The code of your own torch module.")
@table_options
@json_option
def command(
    result: Path,
    examples: str,
    out: Path,
    force: bool,
    steps: int | None,
    name: str | None,
    model: str | None,
    as_json: bool,
    **reading: str | None,
) -> None:
    """Fit the launch model in RESULT, from --algorithm dif-maml, to the EXAMPLES of a new task.

    EXAMPLES has the features and the target. Give the file that this writes to `baygo predict`.
    """
    from peer.data.sources import read_rows
    from peer.storage import writing
    from peer.study.results import SavedPosterior, load_posterior, save_posterior

    check_new(out, force)
    if out.suffix.lower() != ".safetensors":
        raise BaygoError(f"the name of {out} must end in .safetensors")
    saved = load_posterior(result, name).with_model(model)
    if getattr(saved.posterior, "adaptation", None) is None:
        raise BaygoError(f"{result} holds no launch model: learn one with --algorithm dif-maml")

    from peer.models.neural.point.estimate import NeuralPoint

    assert isinstance(saved.posterior, NeuralPoint)
    columns = replace(saved.columns, features=saved.posterior.features)
    rows, usable = read_rows(examples, columns.for_another_table(**reading))
    adapted = saved.posterior.adapted(rows, steps)
    with writing(out):
        save_posterior(SavedPosterior(adapted, columns, saved.missing), out)
    left_out = len(usable) - len(rows)
    if as_json:
        about = {"examples": len(rows), "left_out": left_out, "classes": list(adapted.classes)}
        click.echo(json.dumps({"out": str(out), **about}))
    else:
        lacking = f" ({left_out:,} more have a missing value)" if left_out else ""
        click.echo(f"Adapted to {len(rows):,} examples{lacking}, and wrote {out}.")
