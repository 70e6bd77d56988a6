"""The consistency bound of social machine learning (Bordignon, Vlaski, Matta and Sayed, 2023)."""

from math import exp


def consistency_bound(
    most_rows: int, imbalance: float, logit_bound: float, margin: float, complexity: float
) -> float:
    """A lower bound on the probability that training gives a network which learns the truth.

    In the authors' symbols the arguments are N_max, alpha, beta, epsilon and rho. It says nothing,
    and so is 0, unless the classifiers' Rademacher complexity rho is below the margin epsilon.
    """
    if min(most_rows, imbalance, logit_bound) <= 0 or min(margin, complexity) < 0:
        raise ValueError(
            "rows, imbalance and logit bound must be positive; the others not negative"
        )
    exponent = 8 * most_rows * (max(margin - complexity, 0) / (imbalance * logit_bound)) ** 2
    return max(0.0, 1 - 2 * exp(-exponent))
