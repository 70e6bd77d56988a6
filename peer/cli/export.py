from __future__ import annotations

from pathlib import Path

import click

from peer.cli.options import check_new, insecure_option, names_network, study_option


@click.command("export")
@click.argument("result", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--id", "name", help="Whose posterior to use. Default: the best informed agent's.")
@click.option("--force", is_flag=True, help="Replace FILE.")
@click.option("--model", metavar="MODULE:FACTORY", help="The code of your own model.")
@click.option("--example", metavar="DATA", help="Rows that show ONNX a job's inputs, if they vary.")
@study_option
@insecure_option
def command(
    result: Path,
    file: Path,
    name: str | None,
    force: bool,
    model: str | None,
    example: str | None,
    study: str,
    insecure: bool | None,
) -> None:
    """Write the model as FILE: *.onnx takes raw inputs, and *.safetensors is a state_dict.

    RESULT is the folder that --out named, its result.json, or one of its posteriors. With a
    network file in its place, the running agents are asked.
    """
    from peer.api.studies import connect
    from peer.export.files import check_name, export
    from peer.report.terminal import printable
    from peer.study.results import load_posterior, posterior_of

    check_name(file)
    check_new(file, force)
    if names_network(result):
        outcome, _ = connect(result, name, insecure=bool(insecure)).outcome(study, wait=False)
        saved = posterior_of(outcome, name)
    else:
        saved = load_posterior(result, name)
    for note in (f"Wrote {file}.", *export(saved.with_model(model), file, example)):
        click.echo(printable(note), err=True)
