import numpy as np
import pytest

from peer.data.rows import Labels, Rows, Site
from peer.data.shards import digest, read_site, write_site
from peer.errors import BaygoError

ROWS = Rows(
    {
        "z": np.arange(8.0)[::2],
        "__metadata__": Labels(np.array([0, 1, 1, 0]), ("a", "\xe9")),
        "image": np.arange(16, dtype=np.uint8).reshape(4, 2, 2),
    },
    np.array([1.0, 2.0, 3.0, 4.0]),
)


@pytest.mark.parametrize("rows", [ROWS, ROWS[:0], Rows(ROWS.features), Rows({}, ROWS.target)])
def test_a_site_comes_back_from_a_private_file(rows, tmp_path, plain):
    path = tmp_path / "north.safetensors"
    write_site(Site("north", rows, "north.csv", {"missing z": 2}), path)
    site = read_site(path)
    assert (site.id, site.source, site.left_out) == ("north", "north.csv", {"missing z": 2})
    assert list(plain(site.rows).items()) == list(plain(rows).items())
    assert digest(site.rows) == digest(rows)
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_any_change_alters_the_digest():
    relabelled = Labels(np.array([0, 1, 1, 0]), ("a", "b"))
    others = [
        ROWS[::-1],
        ROWS[:3],
        Rows(ROWS.features, ROWS.target + 1e-12),
        Rows({**ROWS.features, "__metadata__": relabelled}, ROWS.target),
        Rows({name.upper(): column for name, column in ROWS.features.items()}, ROWS.target),
    ]
    assert len({digest(rows) for rows in [ROWS, *others]}) == 6


def test_files_that_cannot_be_used(tmp_path):
    (tmp_path / "bad").write_bytes(b"not rows")
    for name in ("bad", "absent"):
        with pytest.raises(BaygoError, match=name):
            read_site(tmp_path / name)
    with pytest.raises(BaygoError, match="cannot be written"):
        write_site(Site("a", ROWS), tmp_path / "absent" / "rows")
