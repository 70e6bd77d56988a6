"""As samples.py, for pretrained modules and a whole schedule: python modules.py FOLDER.

The path must have the release's `peer` first, and this checkout after it.
"""

import asyncio
import json
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import nn

import peer
from tests.stored.samples import FILES, answers, baygo, enter_with_tables, init, start

CODE = """
from safetensors.torch import load_file
from torch import nn

def body():
    layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6))
    layers.load_state_dict(load_file("weights.safetensors"))
    return layers.requires_grad_(False)

def head():
    return nn.Sequential(body(), nn.Linear(6, 2))

def deep():
    module = head()
    module[0][3].requires_grad_(True)
    return module
"""
_COMMON = ["--target", "ill", "--features", "dose,ward", "--local-steps", "2"]
_HEAD, _DEEP = ([*_COMMON, "--model", f"tuned:{name}"] for name in ("head", "deep"))
RUNS = {
    "head": [*_HEAD, "--standardise"],
    "deep": [*_DEEP, "--prior-centre", "start", "--rounds", "6"],
    "mlp": [*_COMMON, "--model", "mlp", "--hidden", "4"],
    "half-way": [*_DEEP, "--rounds", "12"],
}
# Lasting agents, and the progress at which they were stopped.
NETWORKS = {
    "head": (_HEAD, 1),
    "head-half-way": (_HEAD, 0.4),
    "deep-half-way": ([*_DEEP, "--rounds", "12"], 0.4),
}


async def lasting(network, progress):
    async with AsyncExitStack() as stack:
        agents = await start(stack, network)
        while agents["north"].report().quality.get("progress", 0) < progress:
            await asyncio.sleep(0.001)
        for agent in agents.values() if progress == 1 else ():
            await agent.settled()
    # It may have trained on while it stopped. With no rounds left, a copy serves what was saved.
    with TemporaryDirectory() as folder:
        file = Path(shutil.copytree(network, f"{folder}/copy"), "network.toml")
        file.write_text("rounds = 1\n" + file.read_text().replace("rounds = 12\n", ""))
        async with peer.serve(file, "north") as agent:
            return answers(await agent.result())


def main(folder):
    enter_with_tables(folder)
    Path("tuned.py").write_text(CODE)
    torch.manual_seed(1)
    body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6))
    body(3 * torch.randn(50, 4) + 2)
    save_file(body.state_dict(), "weights.safetensors")
    expected = {}
    for name, (options, progress) in NETWORKS.items():
        init(network := f"networks/{name}", [*FILES, *options])
        expected[network] = asyncio.run(lasting(network, progress))
    for name, options in RUNS.items():
        early = ["--test", "later.csv", "--until-accuracy", "0.01"] * (name == "half-way")
        baygo("run", *FILES, *options, *early, "--out", out := f"runs/{name}")
        Path(out, "report.html").unlink()
        code = None if name == "mlp" else options[options.index("--model") + 1]
        expected[out] = answers(peer.load(out, "north", factory=code))
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
