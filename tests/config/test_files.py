import pytest

from peer.assembly.membership import with_members
from peer.config.files import read_network, write_network
from peer.errors import BaygoError


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "network.toml").write_text(text, encoding="utf-8")
        network = read_network(tmp_path, options)
        return with_members(network, list(network.members)) if network.members else network

    return read_text


def test_options_override_keys_and_paths_start_at_the_file(read, tmp_path):
    network = read('\ufeffdata = "rows.csv"\r\nmin-rows = 5\r\nseed = 1\r\n', seed="2")
    assert (network.data, network.min_rows) == ((str(tmp_path / "rows.csv"),), 5)
    assert network.seed == 2


def test_a_written_file_reads_back_equal_and_can_be_moved(read, tmp_path):
    network = read(
        'test = "./demo"\n[members."São Paulo"]\ndata = "sp.csv"\naddress = "[::1]:7000"\n'
        '[members."a.b"]\nneighbours = ["São Paulo"]\n'
        '[[edges]]\nbetween = ["a.b", "São Paulo"]\ndelay_ms = 5\n'
    )
    write_network(network, tmp_path / "copy.toml")
    assert read_network(tmp_path / "copy.toml") == network
    assert str(tmp_path) not in (tmp_path / "copy.toml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('taget = "y"', "unknown key taget; did you mean target"),
        ('[members.a]\nadress = "h:1"', "unknown key members.a.adress; did you mean address"),
        ('[members.a]\ntarget = "y"', "target belongs above the tables"),
        ('[members.a]\naddress = "0.0.0.0:7000"', "cannot be dialled"),
        ('[members.a]\naddress = "host"', "is not HOST:PORT"),
        ('[members.a]\nneighbours = ["a"]', "a lists itself"),
        ('[members.a]\nneighbours = ["b"]\n[members.b]\n[members.c]', "a cannot reach c"),
        ("delta = 2", "delta: Input should be less than 1, not 2"),
        ("format = 2", "format"),
        ("target = y", "line 1"),
        ("a = " + "[" * 5000, "not TOML"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(BaygoError, match=message):
        read(text)
