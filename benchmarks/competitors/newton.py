"""A site's part in a Newton step of a logistic regression, for the competitors."""

from pathlib import Path

import numpy as np


def expansion(folder, number, point):
    """The rows, and the gradient and information of their log-likelihood."""
    table = np.loadtxt(Path(folder, f"s{number}.csv"), delimiter=",", skiprows=1)
    matrix, target = np.column_stack([np.ones(len(table)), table[:, :-1]]), table[:, -1]
    mean = 1 / (1 + np.exp(-matrix @ np.ravel(point)))
    return len(table), (target - mean) @ matrix, (matrix.T * mean * (1 - mean)) @ matrix
