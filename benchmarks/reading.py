"""Time and memory to load tables of several sizes: `python benchmarks/reading.py`."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The file's name, its rows, its features, and how many agents share it.
CASES = [
    ("small.csv", 250, 14, 1),
    ("wide.csv", 50_000, 200, 1),
    ("long.csv", 500_000, 9, 1),
    ("longer.csv", 5_000_000, 9, 1),
    ("longer.csv", 5_000_000, 9, 12),
    ("longer.parquet", 5_000_000, 9, 1),
]


def write(path: str, rows: str, features: str) -> None:
    import duckdb

    numbers = ", ".join(f"round(100 * random(), 4) AS x{n}" for n in range(1, int(features)))
    duckdb.execute(
        f"COPY (SELECT {numbers}, 'level' || (range % 8) AS kind, round(random(), 4) AS y "
        f"FROM range({rows})) TO '{path}'"
    )


def measure(path: str, agents: str) -> None:
    start = time.process_time()
    from peer.data.columns import Columns
    from peer.data.sources import load

    dataset = load([path], Columns(target="y"), agents=int(agents))
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak >> (20 if sys.platform == "darwin" else 10)
    print(json.dumps([sum(len(site.rows) for site in dataset.sites), seconds, mebibytes]))


def in_own_process(*arguments: object) -> bytes:
    """A child inherits its parent's peak memory, so the parent does none of the work."""
    return subprocess.check_output([sys.executable, __file__, *map(str, arguments)])


def main() -> None:
    print("| Format | Rows | Columns | Agents | CPU seconds, with imports | Peak MiB |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name, rows, features, agents in CASES:
            path = Path(folder, name)
            if not path.exists():
                in_own_process("write", path, rows, features)
            count, seconds, peak = json.loads(in_own_process("measure", path, agents))
            cells = [path.suffix[1:], f"{count:,}", features + 1, agents, f"{seconds:.2f}", peak]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"write": write, "measure": measure}[sys.argv[1]](*sys.argv[2:])
    else:
        main()
