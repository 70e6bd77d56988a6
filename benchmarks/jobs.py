"""The job in docs/jobs.md against a plain torch loop, on MNIST written out as folders of PNG files.

python -m benchmarks.jobs [baselines] [accuracy] [time] [memory] [--images 12000] [--seed 100]
"""

import argparse
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, default_collate

import peer
from peer.data.columns import Columns
from peer.data.sources import load

BATCH, RATE, PASSES, SITES, SPLIT = 128, 0.0035, 20, 4, "dirichlet:0.1"
_CHECKS = ("baselines", "accuracy", "time", "memory")


def example():
    """The docs' own code. `drawn` counts the images that it augments: those trained on."""
    page = (Path(__file__).parents[1] / "docs" / "jobs.md").read_text()
    code = ModuleType("digits")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], vars(code))
    jitter, code.drawn = code.jitter, 0

    def counted(image):
        code.drawn += 1
        return jitter(image)

    code.jitter = counted
    return code


def write(rows, folder, count=None):
    """With `count`, the rows are repeated as far as need be."""
    for number in range(count or len(rows)):
        at = number % len(rows)
        path = folder / rows.target.levels[rows.target.codes[at]] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rows.features["image"][at]).save(path, compress_level=1)
    return folder


def numbered(items):
    return default_collate([(image, int(name)) for image, name in items])


def plain_loop(job, folders, images, seed):
    """Adam with a step size that falls to zero, on so many images in all."""
    torch.manual_seed(seed)
    module, steps = job.module((1, 28, 28), 10), images // BATCH
    optimiser = torch.optim.Adam(module.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    rows = ConcatDataset([job.dataset(folder, True) for folder in folders])
    order = torch.utils.data.RandomSampler(rows, num_samples=steps * BATCH)
    for inputs, classes in DataLoader(rows, BATCH, sampler=order, collate_fn=numbered):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(inputs), classes).backward()
        optimiser.step()
        schedule.step()
    return module.eval()


@torch.no_grad()
def accuracy_of(module, job, folder):
    batches = DataLoader(rows := job.dataset(folder, False), BATCH, collate_fn=numbered)
    return sum(int((module(x).argmax(1) == y).sum()) for x, y in batches) / len(rows)


def skewed_folders(mnist, folder, images, seed):
    share = np.random.default_rng(seed).permutation(len(mnist.sites[0].rows))[:images]
    rows = mnist.sites[0].rows[share]
    table = {
        "image": rows.features["image"],
        "label": np.array(rows.target.levels)[rows.target.codes],
    }
    columns = Columns("label", categorical=("label",))
    sites = load([table], columns, agents=SITES, split=SPLIT, seed=seed).sites
    folders = {site.id: write(site.rows, folder / site.id) for site in sites}
    for site in sites:
        print(f"{site.id} holds, by class: {site.rows.target.counts().tolist()}")
    return folders, write(mnist.test, folder / "test")


def check_accuracy(mnist, folder, images, seed):
    (folders, test), code = skewed_folders(mnist, folder, images, seed), example()
    result = peer.fit(folders, factory=code.job, test=test, seed=seed, timeout=7200)
    scores, drawn = [each.test["accuracy"] for each in result.outcome.agents.values()], code.drawn
    print(f"BayGO, worst and best agent: {min(scores):.2%}, {max(scores):.2%} ({drawn:,} images)")


def check_baselines(mnist, folder, images, seed):
    (folders, test), job = skewed_folders(mnist, folder, images, seed), example().job
    groups = {"All sites' images": list(folders.values())}
    for name, own in (groups | {f"{n} alone": [each] for n, each in folders.items()}).items():
        size = sum(len(job.dataset(each, False)) for each in own)
        module = plain_loop(job, own, PASSES * size, seed)
        print(f"{name}, by a plain loop of {PASSES} passes: {accuracy_of(module, job, test):.2%}")


def _timed(folder, seed, images):
    """In a fresh process, after the imports: BayGO, or with `images` the plain loop."""
    code = example()
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)]), peer.fit
    start = time.process_time()
    if images:
        plain_loop(code.job, [folder], images, seed)
    else:
        peer.fit(folder, factory=code.job, seed=seed, timeout=7200)
    return time.process_time() - start, code.drawn


def check_time(mnist, folder, images, seed):
    write(mnist.sites[0].rows, folder := folder / "one", images)
    ours, drawn = in_new_process(_timed, folder, seed, None)
    plain, _ = in_new_process(_timed, folder, seed, drawn)
    print(f"One site, {drawn:,} images: {ours:.1f} CPU s against {plain:.1f}, {ours / plain:.2f}x")


def _peak_megabytes(folder, seed):
    peer.fit(folder, factory=example().job, seed=seed, rounds=4, local_steps=10)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def check_memory(mnist, folder, images, seed):
    """With a short schedule, since the steps do not add to it."""
    for count in (10_000, 100_000):
        own = write(mnist.sites[0].rows, folder / str(count), count)
        print(f"{count:,} images: a peak of {in_new_process(_peak_megabytes, own, seed):.0f} MiB")


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"Of {', '.join(_CHECKS)}. Default: all.")
    parser.add_argument("--images", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)
    mnist = load(["mnist"], Columns())
    for name in options.checks or _CHECKS:
        with tempfile.TemporaryDirectory() as folder:
            globals()[f"check_{name}"](mnist, Path(folder), options.images, options.seed)


if __name__ == "__main__":
    main()
