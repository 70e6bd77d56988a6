"""The basis of a subspace, from its table."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from peer.assembly.heterogeneous.tables import row_by_site, rows_by_site
from peer.config.network import Network
from peer.data.side_tables import number
from peer.errors import BaygoError


def read_basis(network: Network, path: Path) -> dict[str, Any]:
    """A column for each basis vector, and a row for each site, or each site and `coefficient`."""

    def values(site: str, row: dict[str, str]) -> tuple[float, ...]:
        return tuple(number(row[name], f"{path}, {site}, {name}") for name in sorted(row))

    found = rows_by_site(network, path)
    if "coefficient" not in next(iter(found.values()))[0]:
        return {site: values(site, row) for site, row in row_by_site(network, path).items()}
    basis: dict[str, dict[str, tuple[float, ...]]] = {site: {} for site in found}
    for site, rows in found.items():
        for row in rows:
            name = row.pop("coefficient")
            if basis[site].setdefault(name.casefold(), values(site, row)) != values(site, row):
                raise BaygoError(f"{path} has two different rows for {name} at {site}")
    return basis


def basis_of(network: Network, coefficients: Sequence[str]) -> np.ndarray:
    """Shape (agents, 1 or coefficients, vectors), with the agents in order of id."""
    if not isinstance(given := network.subspace, dict):
        raise BaygoError("the algorithm subspace needs --subspace, a table of its basis")
    rows = []
    for site in sorted(network.members):
        if (own := given.get(site)) is None:
            raise BaygoError(f"the subspace says nothing of {site}")
        if not isinstance(own, dict):
            rows.append([own])
            continue
        named = {name.casefold(): values for name, values in own.items()}
        if odd := sorted(named.keys() ^ {name.casefold() for name in coefficients}):
            raise BaygoError(
                f"the subspace needs a row at {site} for each of {', '.join(coefficients)[:300]}, "
                f"and no others, but differs in {odd[0]}"
            )
        rows.append([named[name.casefold()] for name in coefficients])
    if len({len(values) for own in rows for values in own}) > 1:
        raise BaygoError("the subspace's rows must all have one number for each basis vector")
    if not (basis := np.array(rows, dtype=float)).any() or np.abs(basis).max() > 1e50:
        raise BaygoError("the subspace needs a basis vector that is not zero, and none beyond 1e50")
    return basis
