"""Generated times to an event at sites with different baselines, and studies of them."""

import numpy as np
import pandas as pd

from peer.sim.simulator import Faults, Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse

BAD_LINKS = Faults(loss=0.2, duplication=0.2, delay_seconds=0.05)


def patients(rows, seed=0, sites=4, whole_days=True):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"site": random.integers(sites, size=rows)})
    frame["x"] = random.normal(size=rows) + frame.site / sites
    frame["age"] = random.integers(30, 90, rows)
    frame["arm"] = random.choice(["a", "b"], rows)
    risk = np.exp(0.5 * frame.x + 0.7 * (frame.arm == "b") + frame.site / sites)
    life, followed = random.exponential(60 / risk), random.uniform(0, 80, rows)
    # The guard's noise is keyed by the rows, and the last bit of `exp` depends on the processor.
    time = np.minimum(life, followed).round(8)
    frame["site"] = "s" + frame.site.astype(str)
    return frame.assign(t=np.ceil(time) if whole_days else time, e=(life <= followed) * 1)


def simulation(frame, faults=None, **options):
    return Simulation(plan_network(parse({"site": "site", **options}), [frame]), faults)


def files_of(frame, folder):
    for name, rows in frame.groupby("site"):
        rows.drop(columns="site").to_csv(folder / f"{name}.csv", index=False)
    return {name: folder / f"{name}.csv" for name in sorted(set(frame.site))}
