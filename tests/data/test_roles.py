"""Columns other than the features and the target take the same path as they do."""

import pytest

from peer.data.columns import Columns
from peer.data.rows import Rows, concatenate
from peer.data.shards import read_site, write_site
from peer.data.sources import load
from peer.errors import BaygoError
from peer.wire.rows import pack_rows, unpack_rows

TEXT = "s,x,Days,died,w,y\na,1,10,no,1,5\nb,2,20,yes,2,6\na,3,NA,no,3,7\na,4,40,Y,4,8\n"
ROLES = {"time": "days", "event": "died", "weight": "w", "target 2": "y"}


def test_roles_are_read_shared_out_staged_sent_and_joined(table, tmp_path, plain):
    dataset = load([table(TEXT)], Columns(site="s", roles=ROLES))
    assert dataset.columns.features == ("x",)
    assert dataset.sites[0].left_out == {"missing days": 1}
    parts = []
    for site in dataset.sites:
        write_site(site, path := tmp_path / "rows.safetensors")
        parts.append(unpack_rows(pack_rows(read_site(path).rows), site.rows))
    rows = concatenate(parts)[::-1]
    assert plain(rows) == {"x": [2, 4, 1]}
    assert plain(Rows(rows.roles)) == {
        "time": [20, 40, 10],
        "event": ["yes", "yes", "no"],
        "weight": [2, 4, 1],
        "target 2": [6, 8, 5],
    }


def test_a_weight_is_a_number_and_no_feature(table):
    with pytest.raises(BaygoError, match="'no' is not a finite number"):
        load([table(TEXT)], Columns("y", roles={"weight": "died"}))
    with pytest.raises(BaygoError, match="'w' is the weight"):
        load([table(TEXT)], Columns("y", ("w",), roles={"weight": "w"}))
