import pytest

from peer.data.rows import Labels


@pytest.fixture
def table(tmp_path):
    """Writes text or bytes to a file and gives its path."""

    def write(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def plain():
    """Rows as a dictionary of lists, with the target under "target"."""

    def values(column):
        if isinstance(column, Labels):
            return [column.levels[code] for code in column.codes]
        return column.tolist()

    def convert(rows):
        target = {} if rows.target is None else {"target": rows.target}
        return {name: values(column) for name, column in {**rows.features, **target}.items()}

    return convert
