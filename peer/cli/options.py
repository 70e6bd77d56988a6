"""Options made from the keys of the network file, so that the two cannot drift apart."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from peer.errors import BaygoError
from peer.membership.network import Network
from peer.options import flag
from peer.study.files import is_network_file, read_network, read_settings
from peer.study.settings import Settings, groups, parse
from peer.study.study import FOUNDING

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
insecure_option = click.option("--insecure", is_flag=True, default=None, help="Use plaintext.")
study_option = click.option(
    "--study",
    default=FOUNDING,
    metavar="NAME",
    help="Default: the one that the network file names.",
)


class SectionedCommand(click.Command):
    """Lists its many options under the sections of the settings that they come from."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        records = {each.name: each.get_help_record(ctx) for each in options}
        sections: dict[str, list[tuple[str, str] | None]] = {}
        for group, keys in groups():
            sections.setdefault(group.title, []).extend(
                records.pop(k) for k in keys if k in records
            )
        for title, listed in {"Options": list(records.values()), **sections}.items():
            if shown := [record for record in listed if record]:
                with formatter.section(title):
                    formatter.write_dl(shown)


def network_options(only: Collection[str] | None = None) -> Callable[[F], F]:
    """Each arrives as a keyword argument, which is None unless it was given."""

    def decorate(function: F) -> F:
        for key, field in reversed(list(_described(only))):
            name, kinds = flag(key), _leaves(field.annotation)
            text = field.description
            if field.default not in (None, False, ()) and not field.default_factory:
                listed = field.default if isinstance(field.default, tuple) else [field.default]
                text += f" Default: {','.join(map(str, listed))}."
            if bool in kinds:
                names = name if field.default is False else f"{name}/--no-{name[2:]}"
                function = click.option(names, key, is_flag=True, default=None, help=text)(function)
                continue
            if all(isinstance(kind, str) for kind in kinds):
                text += f" One of: {', '.join(kinds)}."
            metavar = "N" if kinds[0] in (int, float) else "TEXT"
            function = click.option(name, key, metavar=metavar, help=text)(function)
        return function

    return decorate


# How a table to predict on or to add is written: the arguments of `Columns.for_another_table`.
table_options = network_options(only=("decimal", "missing", "encoding", "names"))


def _described(only: Collection[str] | None) -> Iterator[tuple[str, Any]]:
    fields = ((key, group.model_fields[key]) for group, keys in groups() for key in keys)
    wanted = (each for each in fields if each[1].description and (not only or each[0] in only))
    # Stopping early spares a command with a few common options the import of every model.
    return islice(wanted, len(only) if only else None)


def settings_from(data: Sequence[str], options: Mapping[str, Any]) -> Settings:
    """From a network file, which the options override, or from the options and the data alone."""
    given = {key: value for key, value in options.items() if value is not None}
    files = [source for source in data if is_network_file(source)]
    if files and len(data) > 1:
        raise BaygoError(f"give {files[0]} alone: its data goes under its key `data`")
    return read_settings(files[0], given) if files else parse({**given, "data": data})


def live_network(path: str, insecure: bool | None) -> Network:
    """The file of a network whose agents are to be called."""
    return read_network(path, {"insecure": True} if insecure else {})


def names_network(path: Path) -> bool:
    """Whether a RESULT argument means running agents. A folder that holds both means its result."""
    from peer.study.results import RESULT

    return is_network_file(path) and not (path / RESULT).exists()


def check_new(path: Path, force: bool) -> None:
    if path.exists() and not (force and path.is_file()):
        raise BaygoError(f"{path} exists already: give another name, or add --force")


def _leaves(annotation: Any) -> list[Any]:
    """The types and literal values within an annotation."""
    if get_origin(annotation) is Literal or not get_args(annotation):
        return list(get_args(annotation)) or [annotation]
    return [leaf for part in get_args(annotation) for leaf in _leaves(part)]
