import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import click

from peer.cli.options import insecure_option, json_option
from peer.errors import BaygoError

_VARYING = ("number", "time", "bytes", "previous", "hash")


@click.command("audit")
@click.argument("network_path", metavar="NETWORK")
@click.option("--id", "member", help="Whose log. Default: the only member with a key here.")
@click.option("--study", help="Show only this study's entries.")
@click.option("--state", help="Read this state folder, and do not ask the agent.")
@insecure_option
@json_option
def command(
    network_path: str,
    member: str | None,
    study: str | None,
    state: str | None,
    insecure: bool | None,
    as_json: bool,
) -> None:
    """Show what a site approved and what left it. Exit with 1 if the log has been changed."""
    from peer.api.studies import connect
    from peer.report.terminal import printable

    entries, problem = connect(network_path, member, insecure=bool(insecure)).audit(state)
    shown = [each for each in entries if study in (None, each.get("study"))]
    if as_json:
        click.echo(json.dumps({"intact": not problem, "problem": problem, "entries": shown}))
    else:
        for entry in _merged(shown):
            click.echo(printable(_line(entry)))
        if not problem:
            last = f"; the last has the hash {entries[-1]['hash']}" if entries else ""
            click.echo(f"The log is intact, with {len(entries):,} entries{last}.")
    if problem:
        raise BaygoError(f"the audit log is not as it was written: {problem}")


def _merged(entries: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A run of like releases as one, since a study may make hundreds."""

    def likeness(entry: dict[str, Any]) -> object:
        if not isinstance(entry.get("bytes"), int):
            return object()
        return {key: value for key, value in entry.items() if key not in _VARYING}

    for _, alike in groupby(entries, likeness):
        first, *rest = alike
        if rest:
            first = first | {
                "bytes": first["bytes"] + sum(each["bytes"] for each in rest),
                "repeats": f"{len(rest) + 1:,} times until {rest[-1].get('time')}",
            }
        yield first


def _line(entry: dict[str, Any]) -> str:
    columns = entry.get("columns")
    facts = entry | {"columns": ", ".join(map(str, columns)) if isinstance(columns, list) else None}
    wording = {
        "kind": "{}",
        "repeats": "{}",
        "by": "by {}",
        "submitter": "submitted by {}",
        "reason": "{}",
        "rows": "{} rows",
        "bytes": "{} bytes",
        "columns": "columns {}",
        "to": "to {}",
        "approval": "approved by {}",
    }
    told = (text.format(facts[key]) for key, text in wording.items() if facts.get(key) is not None)
    return f"{entry.get('time')}  {entry.get('study')}  {entry.get('event')}: {'; '.join(told)}"
