"""Small problems for the five algorithms, and their answers from closed forms."""

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from peer.sim.simulator import Simulation
from peer.study.plan import plan_network
from peer.study.settings import parse

PLANTS = ("north", "east", "south", "west")
AGES = dict(zip(PLANTS, (0, 1, 2, 4), strict=True))
TERMS = ("intercept", "heat", "load")


def plants(sizes=(30, 60, 20, 45), seed=0):
    """Sites that differ in rows, inputs and slopes, with columns on awkward scales."""
    random, tables = np.random.default_rng(seed), {}
    for (name, age), size in zip(AGES.items(), sizes, strict=True):
        heat = random.normal(300 + 5 * age, 10, size)
        load = heat / 1000 + random.normal(0, 0.01, size)
        output = 5000 + (0.5 + age / 10) * (heat - 300) - 200 * load + random.normal(0, 2, size)
        tables[name] = pd.DataFrame({"heat": heat, "load": load, "output": output})
    return tables


def machines(rows, random, states=None):
    """Three states, of which each sensor tells only one from the other two, and badly."""
    states = random.integers(3, size=rows) if states is None else np.asarray(states)
    names = ("hum", "warmth", "current")
    table = {
        name: (states == at) + random.normal(size=len(states)) for at, name in enumerate(names)
    }
    return pd.DataFrame({**table, "state": np.array(["idle", "busy", "worn"])[states]})


def sensors(random, rows=300):
    views = {"sound": "hum", "heat": "warmth", "power": "current"}
    return {name: machines(rows, random)[[column, "state"]] for name, column in views.items()}


def lines(random, labs=3, samples=20, points=12):
    """Each sample is a line through the origin, with a slope of its own."""
    sample = np.repeat(np.arange(labs * samples), points)
    x = random.normal(size=len(sample))
    y = random.normal(size=labs * samples)[sample] * x
    return pd.DataFrame({"lab": [f"l{n % labs}" for n in sample], "sample": sample, "x": x, "y": y})


def plan(tables, factory=None, **options):
    return plan_network(parse(options), tables, factory=factory)


def simulation(tables, faults=None, factory=None, **options):
    return Simulation(plan(tables, factory, **options), faults)


def run_to(simulated, name, rounds):
    while simulated.agents[name].node.rounds < rounds:
        simulated.run_until(simulated.now + 0.002)


def coefficients(outcome, names=PLANTS, terms=TERMS):
    found = (outcome.agents[name].posterior.estimates() for name in names)
    return np.array([[each[term].mean for term in terms] for each in found])


def matrix(table):
    return np.column_stack([np.ones(len(table)), table.heat, table.load])


def normal_equations(tables):
    """Of all the sites' stacked coefficients."""
    gram = block_diag(*(matrix(each).T @ matrix(each) for each in tables.values()))
    return gram, np.concatenate([matrix(each).T @ each.output for each in tables.values()])


def assert_same_fits(tables, found, expected, within):
    """In the target's units, on every row of every site."""
    rows = matrix(pd.concat(tables.values()))
    assert np.abs(rows @ (found - expected).T).max() < within
