"""The text job of docs/jobs.md on four label-skewed sites, against a plain torch loop.

    python -m benchmarks.text_lora [--seed 100] [--only baygo|central|alone] [KEY=VALUE ...]

The task: from which of six installed libraries is the first line of this docstring? Each site has
three of the six. KEY=VALUE are options of `peer.fit`.
"""

import argparse
import csv
import json
import re
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import peer

LIBRARIES = ("matplotlib", "networkx", "pandas", "scipy", "statsmodels", "torch")
HELD = {"a": (0, 1, 2), "b": (3, 4, 5), "c": (0, 2, 4), "d": (1, 3, 5)}
TRAIN, TEST, WORDS = 300, 300, 7  # rows a class, and words a row
PASSES, BATCH, RATE = 6, 32, 2e-3  # of the plain loop


def lines_of(library):
    """The first words of each docstring. Short rows keep the CPU time down."""
    found = set()
    for path in sorted(Path(find_spec(library).origin).parent.rglob("*.py"))[:600]:
        if "tests" in path.parts:
            continue
        for line in re.findall(r':\n +r?"""\s*(.+)', path.read_text()):
            words = re.findall(r"\b[a-z]{1,12}\b", line.lower())
            found |= {" ".join(words[:WORDS])} if len(words) >= WORDS else set()
    return found


def write_task(folder, seed):
    random, seen = np.random.default_rng(seed), set()
    files = {name: [] for name in (*HELD, "test")}
    for at, library in enumerate(LIBRARIES):
        lines = random.permutation(sorted(lines_of(library) - seen))[: TRAIN + TEST].tolist()
        assert len(lines) == TRAIN + TEST, (library, len(lines))
        seen |= set(lines)
        files["test"] += [(line, library) for line in lines[TRAIN:]]
        holders = [name for name, classes in HELD.items() if at in classes]
        for start, name in enumerate(holders):
            files[name] += [(line, library) for line in lines[start : TRAIN : len(holders)]]
    for name, rows in files.items():
        with open(folder / f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])


def documented_job():
    page = (Path(__file__).parents[1] / "docs/jobs.md").read_text()
    [code] = [each for each in re.findall(r"```python\n(.*?)```", page, re.S) if "peft" in each]
    exec(code, names := {})
    return names["job"]


def plain_loop(job, rows, test, seed):
    """AdamW with a step that falls linearly. Returns the test accuracy."""

    def batches(rows, **options):
        for batch in torch.utils.data.DataLoader(rows, BATCH, collate_fn=job.collate, **options):
            yield torch.tensor([LIBRARIES.index(each) for each in batch.pop("label")]), batch

    torch.manual_seed(seed)
    model = job.module((), len(LIBRARIES)).train()
    adam = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, PASSES * -(-len(rows) // BATCH))
    for _ in range(PASSES):
        for labels, batch in batches(rows, shuffle=True):
            torch.nn.functional.cross_entropy(model(**batch).logits, labels).backward()
            adam.step()
            schedule.step()
            adam.zero_grad()
    model.eval()
    with torch.no_grad():
        right = [model(**batch).logits.argmax(1) == labels for labels, batch in batches(test)]
    return float(torch.cat(right).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--only", choices=["baygo", "central", "alone"])
    parser.add_argument("options", nargs="*")
    given = parser.parse_args()
    torch.set_num_threads(1)
    job = documented_job()
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name), given.seed)
        paths = {site: folder / f"{site}.csv" for site in HELD}
        rows, test = (
            [job.dataset(path) for path in paths.values()],
            job.dataset(folder / "test.csv"),
        )

        def baygo():
            options = dict(each.split("=") for each in given.options)
            result = peer.fit(paths, factory=job, seed=given.seed, timeout=86_400, **options)
            found = result.predict(folder / "test.csv").columns()["class"]
            reports = [each.report for each in result.outcome.agents.values()]
            print(f"rounds {[each.rounds for each in reports]}, bytes {result.outcome.bytes:,}")
            return float(np.mean(found == [row["label"] for row in test]))

        runs = {
            "baygo": baygo,
            "central": lambda: plain_loop(
                job, [row for own in rows for row in own], test, given.seed
            ),
            "alone": lambda: [plain_loop(job, own, test, given.seed) for own in rows],
        }
        for kind in [given.only] if given.only else runs:
            start, accuracy = time.process_time(), runs[kind]()
            print(json.dumps({kind: accuracy, "cpu_s": round(time.process_time() - start)}))


if __name__ == "__main__":
    main()
