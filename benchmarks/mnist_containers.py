"""Six containers learn MNIST, split as in the paper. It needs Docker.

python -m benchmarks.mnist_containers FOLDER_OF_IDX_FILES
"""

import csv
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.commands import measure, print_header, print_row
from tests.deploy.engine.stack import by_agent, eventually, query, running


def observe(folder: Path, mnist: Path) -> None:
    labels = gzip.decompress((mnist / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    with running(folder) as stack:
        started = time.monotonic()

        def at_rest() -> bool:
            waiting = by_agent("baygo_pending + baygo_busy + baygo_missing_members")
            return len(waiting) == len(stack.agents) and not any(waiting.values())

        eventually(at_rest, 1800)
        print(f"All at rest {time.monotonic() - started:.0f} s after the last container started.")
        cpu = by_agent("process_cpu_seconds_total")
        memory = by_agent("max_over_time(process_resident_memory_bytes[1h])")
        status = stack.status()
        print_header("Agent", "Rows", "Rounds", "Test accuracy", "MB sent", "CPU s", "Resident MiB")
        for agent in status["agents"]:
            name, operator = agent["id"], ["run", "--rm", "-v", f"{mnist}:/mnist:ro", "operator"]
            answer = stack.compose(*operator, "predict", ".", "/mnist", "--id", name)
            said = [row["class"] for row in csv.DictReader(answer.splitlines())]
            right = sum(int(each) == label for each, label in zip(said, labels, strict=True))
            learned = f"{agent['rows']:,}", agent["rounds"], f"{right / len(labels):.2%}"
            costs = f"{agent['bytes'] / 1e6:.1f}", f"{cpu[name]:.0f}", f"{memory[name] / 2**20:.0f}"
            print_row(name, *learned, *costs)
        board = json.loads((folder / "deploy/grafana/dashboards/baygo.json").read_text())
        empty = [
            panel["title"]
            for panel in board["panels"]
            for target in panel.get("targets", ())
            if not query(target["expr"].replace("$job", "mnist").replace("$study", "default"))
        ]
        print(f"\nComplete: {status['complete']}. Panels without data: {', '.join(empty)}.")


if __name__ == "__main__":
    data = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        network = Path(scratch, "network.toml")
        network.write_text(
            f'name = "mnist"\ndata = {json.dumps(str(data))}\nagents = 6\nsplit = "paper"\n'
        )
        measure("deploy", "compose", network)
        observe(Path(scratch, "compose"), data)
