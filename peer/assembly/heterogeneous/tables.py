"""Side tables that say something about each site."""

from __future__ import annotations

from pathlib import Path

from peer.config.network import Network
from peer.data.side_tables import read_text_table
from peer.errors import BaygoError

_ID_COLUMNS = ("site", "agent", "id", "name", "station", "location")


def member_named(network: Network, text: str) -> str | None:
    if text in network.members:
        return text
    return next((name for name in network.members if name.casefold() == text.casefold()), None)


def rows_by_site(network: Network, path: Path) -> dict[str, list[dict[str, str]]]:
    """Each member's rows, with headers in lower case. Other sites' rows are passed over."""
    spellings = (*([network.site.casefold()] if network.site else []), *_ID_COLUMNS)
    rows = [{name.casefold(): text for name, text in row.items()} for row in read_text_table(path)]
    columns = [name for name in spellings if rows and name in rows[0]]
    if not columns:
        raise BaygoError(f"{path} needs rows, and a column `site` with the agents' ids")
    known = {name.casefold() for name in network.members}
    column = max(columns, key=lambda name: len(known & {row[name].casefold() for row in rows}))
    found: dict[str, list[dict[str, str]]] = {name: [] for name in network.members}
    for row in rows:
        if member := member_named(network, row.pop(column)):
            found[member].append(row)
    if lacking := [name for name, own in found.items() if not own]:
        raise BaygoError(
            f"{path} has no row for {', '.join(lacking)[:300]}. The agents' ids come from --site, "
            "--agents or the names of the data files"
        )
    return found


def row_by_site(network: Network, path: Path) -> dict[str, dict[str, str]]:
    found = rows_by_site(network, path)
    for name, rows in found.items():
        if any(row != rows[0] for row in rows):
            raise BaygoError(f"{path} has {len(rows)} different rows for {name}")
    return {name: rows[0] for name, rows in found.items()}
