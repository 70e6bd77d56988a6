from typing import Any

import click

from peer.cli.learning import conclude, in_simulator, learn
from peer.cli.options import SectionedCommand, json_option, network_options, settings_from


@click.command("simulate", cls=SectionedCommand)
@click.argument("data", nargs=-1, required=True)
@network_options()
@json_option
def command(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Like `run`, but in one process and on a virtual clock, so it repeats bit for bit."""
    settings = settings_from(data, options)
    conclude(learn(settings, in_simulator), as_json)
