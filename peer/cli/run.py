from typing import Any

import click

from peer.cli.learning import conclude, in_processes, learn
from peer.cli.options import SectionedCommand, json_option, network_options, settings_from


@click.command("run", cls=SectionedCommand)
@click.argument("data", nargs=-1, required=True)
@network_options()
@json_option
def command(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Learn from DATA with one process for each agent, over gRPC on this machine.

    DATA is a table, several tables (one site each), an .npz, a folder of idx files, the name
    `mnist`, or a network file.
    """
    settings = settings_from(data, options)
    conclude(learn(settings, in_processes(settings), resumes=True), as_json)
