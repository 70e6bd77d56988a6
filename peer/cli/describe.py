from typing import Any

import click

from peer.cli.learning import conclude, in_simulator, learn
from peer.cli.options import SectionedCommand, json_option, network_options, settings_from

_OPTIONS = (
    *("by", "features", "where", "categorical", "site", "min_rows", "out"),
    *("missing", "decimal", "encoding", "names"),
)


@click.command("describe", cls=SectionedCommand)
@click.argument("data", nargs=-1, required=True)
@network_options(only=_OPTIONS)
@json_option
def command(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Counts, missing values, means, sds, quartiles and levels of DATA, a table or one a site.

    Sites that keep their own files get the same table from a study with `--model describe`.
    """
    settings = settings_from(data, {**options, "model": "describe"})
    outcome = learn(settings, in_simulator)
    conclude(outcome, as_json, with_agents=False)
