"""Options made from the keys of the network file, so that the two cannot drift apart."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from peer.config.files import from_options, is_network_file, read_network, read_with_members
from peer.config.heterogeneous import HeterogeneousSettings
from peer.config.network import DataSettings, LearningSettings, Network, RunSettings
from peer.config.neural import NeuralSettings
from peer.config.section import Section
from peer.errors import BaygoError

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
insecure_option = click.option("--insecure", is_flag=True, default=None, help="Use plaintext.")


_SECTIONS: dict[str, type[Section]] = {
    "Data": DataSettings,
    "Learning": LearningSettings,
    "Running": RunSettings,
    "Neural models": NeuralSettings,
    "Sites that differ": HeterogeneousSettings,
}


class SectionedCommand(click.Command):
    """Lists its many options under the sections of the settings that they come from."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        records = {each.name: each.get_help_record(ctx) for each in options}
        sections = {
            title: [records.pop(key) for key in settings.model_fields if key in records]
            for title, settings in _SECTIONS.items()
        }
        for title, listed in {"Options": list(records.values()), **sections}.items():
            with formatter.section(title):
                formatter.write_dl([record for record in listed if record])


def network_options(only: Collection[str] | None = None) -> Callable[[F], F]:
    """Each arrives as a keyword argument, which is None unless it was given."""

    def decorate(function: F) -> F:
        for key, field in reversed(Network.model_fields.items()):
            if field.description is None or (only is not None and key not in only):
                continue
            flag, kinds = key.replace("_", "-"), _leaves(field.annotation)
            text = field.description
            if field.default not in (None, False, ()) and not field.default_factory:
                listed = field.default if isinstance(field.default, tuple) else [field.default]
                text += f" Default: {','.join(map(str, listed))}."
            if bool in kinds:
                names = f"--{flag}" if field.default is False else f"--{flag}/--no-{flag}"
                function = click.option(names, key, is_flag=True, default=None, help=text)(function)
                continue
            if all(isinstance(kind, str) for kind in kinds):
                text += f" One of: {', '.join(kinds)}."
            metavar = "N" if kinds[0] in (int, float) else "TEXT"
            function = click.option(f"--{flag}", key, metavar=metavar, help=text)(function)
        return function

    return decorate


# How a table to predict on or to add is written: the arguments of `Columns.for_another_table`.
table_options = network_options(only=("decimal", "missing", "encoding", "names"))


def network_from(data: Sequence[str], options: Mapping[str, Any]) -> Network:
    """From a network file, which the options override, or from the options and the data alone."""
    given = {key: value for key, value in options.items() if value is not None}
    files = [source for source in data if is_network_file(source)]
    if files and len(data) > 1:
        raise BaygoError(f"give {files[0]} alone: its data goes under its key `data`")
    return read_network(files[0], given) if files else from_options({**given, "data": data})


def live_network(path: str, insecure: bool | None) -> Network:
    """The file of a network whose agents are to be called."""
    return read_with_members(path, {"insecure": True} if insecure else {})


def _leaves(annotation: Any) -> list[Any]:
    """The types and literal values within an annotation."""
    if get_origin(annotation) is Literal or not get_args(annotation):
        return list(get_args(annotation)) or [annotation]
    return [leaf for part in get_args(annotation) for leaf in _leaves(part)]
