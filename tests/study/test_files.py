import pytest

from peer.errors import BaygoError
from peer.study.files import read_settings, write_settings


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "network.toml").write_text(text, encoding="utf-8")
        settings = read_settings(tmp_path, options)
        network = settings.network
        return settings.with_network(network.linked(0)) if network.members else settings

    return read_text


def test_options_override_keys_and_paths_start_at_the_file(read, tmp_path):
    settings = read('\ufeffdata = "rows.csv"\r\nmin-rows = 5\r\nseed = 1\r\n', seed="2")
    assert (settings.sites.data, settings.learning.min_rows) == ((str(tmp_path / "rows.csv"),), 5)
    assert settings.learning.seed == 2


def test_a_written_file_reads_back_equal_and_can_be_moved(read, tmp_path):
    settings = read(
        'test = "./demo"\n[members."São Paulo"]\ndata = "sp.csv"\naddress = "[::1]:7000"\n'
        '[members."a.b"]\nneighbours = ["São Paulo"]\n'
        '[[edges]]\nbetween = ["a.b", "São Paulo"]\ndelay_ms = 5\n'
    )
    write_settings(settings, tmp_path / "copy.toml")
    assert read_settings(tmp_path / "copy.toml").given() == settings.given()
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
