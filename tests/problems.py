"""Generated regression problems, and short ways to run a network on them."""

import numpy as np
import pandas as pd

from peer.sim.simulator import Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse, with_member

GRAPHS = ["ring", "line", "star", "grid", "complete", "regular:4", "geometric"]


def regression_sites(sizes, seed=0, width=2):
    """Each site sees its own part of the feature space."""
    random = np.random.default_rng(seed)
    slopes, sites = random.normal(size=width), {}
    for number, size in enumerate(sizes):
        features = random.normal(random.normal(0, 2, width), random.uniform(0.3, 2), (size, width))
        site = pd.DataFrame(features, columns=[f"x{column}" for column in range(width)])
        sites[f"s{number}"] = site.assign(y=1.5 + features @ slopes + random.normal(size=size))
    return sites


def pooled(sites):
    return pd.concat(sites.values(), ignore_index=True)


def design(frame):
    return np.column_stack([np.ones(len(frame)), frame.drop(columns="y")])


def plan_for(sites, **options):
    return plan_network(parse({"target": "y", "min_rows": 1, **options}), sites)


def with_data(settings, name, path):
    """As `baygo agent --data` gives a member its file."""
    return settings.with_network(with_member(settings.network, name, {"data": str(path)}))


def simulate(sites, faults=None, **options):
    return Simulation(plan_for(sites, **options), faults).run()


def moments_of(agent):
    """The mean and covariance (for unknown noise, the scale matrix) in the data's units."""
    belief = agent.posterior.coefficients.in_own_units()
    return belief.mean, belief.covariance


def assert_relatively_close(found, expected, tolerance=1e-8):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
