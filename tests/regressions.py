"""Generated logistic and Poisson problems, split among sites in the ways that are hardest."""

import numpy as np
import pandas as pd

MODELS = ["binary", "multinomial", "poisson"]
SPLITS = ["iid", "by class", "by feature", "by level", "separated", "tiny", "opposed"]


def table(model, rows, seed, strength=1.0, base=0.0):
    """`base` moves the intercept: rare classes, or counts of any size."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"u": random.normal(size=rows), "v": random.exponential(size=rows)})
    frame["kind"] = random.choice(["a", "b", "c"], rows, p=[0.5, 0.3, 0.2])
    matrix = design(frame).to_numpy()
    weights = random.normal(0, strength, (matrix.shape[1], 3 if model == "multinomial" else 1))
    predictors = base + matrix @ weights
    if model == "poisson":
        return frame.assign(y=random.poisson(np.exp(np.minimum(predictors[:, 0], base + 8))))
    utilities = np.column_stack([np.zeros(rows), predictors])
    chosen = (utilities + random.gumbel(size=utilities.shape)).argmax(axis=1)
    return frame.assign(y=[f"c{each}" for each in chosen])


def design(frame):
    """With the names that BayGO gives its coefficients."""
    features = frame.drop(columns="y", errors="ignore")
    matrix = pd.get_dummies(features, prefix_sep="=", drop_first=True, dtype=float)
    return pd.concat([pd.Series(1.0, frame.index, name="intercept"), matrix], axis=1)


def unwidened(prediction):
    """The probabilities, without the even share that the manual says unfamiliar rows get."""
    even = 1 / len(prediction.classes)
    return even + (prediction.probabilities - even) * np.maximum(prediction.novelty, 1)[:, None]


def share(frame, split, count, seed=0):
    random = np.random.default_rng(seed)
    rank = frame.y.rank(method="dense").to_numpy()
    if split == "by class":
        owners = _in_order(rank, count, random)
    elif split == "by feature":
        owners = _in_order(frame.u.to_numpy(), count, random)
    elif split == "by level":
        owners = _in_order(frame.kind.rank().to_numpy(), count, random)
    elif split in ("separated", "opposed"):
        # At each site u alone tells the classes apart, but not in the same way at all sites.
        high = rank > np.median(rank) if rank.max() > np.median(rank) else rank == rank.max()
        agrees = high == (frame.u > frame.u.median()).to_numpy()
        most = count - 1 if split == "separated" else count // 2
        drawn = random.integers(1 << 30, size=len(frame))
        owners = np.where(agrees, drawn % most, most + drawn % (count - most))
    elif split == "tiny":
        # Sites of 0, 1, 2, ... rows, and the last with all the rest.
        owners = np.full(len(frame), count - 1)
        few = np.repeat(np.arange(count - 1), np.arange(count - 1))[: len(frame)]
        owners[: len(few)] = few
    else:
        owners = random.integers(count, size=len(frame))
    return {f"s{number}": frame[owners == number] for number in range(count)}


def _in_order(values, count, random):
    return np.lexsort((random.random(len(values)), values)).argsort() * count // len(values)


def reference(frame, weights=None):
    """Each coefficient's estimate and standard error by statsmodels, on the pooled rows."""
    import statsmodels.api as sm

    matrix = design(frame)
    classes = [] if frame.y.dtype.kind in "if" else sorted(set(frame.y))
    if len(classes) > 2:
        codes = np.searchsorted(classes, frame.y.to_numpy(str))
        found = sm.MNLogit(codes, matrix.to_numpy()).fit(disp=False, tol=1e-12, maxiter=100)
        names = [f"{each}: {term}" for each in classes[1:] for term in matrix]
        return dict(
            zip(names, zip(found.params.T.flat, found.bse.T.flat, strict=True), strict=True)
        )
    family = sm.families.Binomial() if classes else sm.families.Poisson()
    target = (frame.y == classes[1]).astype(float) if classes else frame.y
    found = sm.GLM(target, matrix, family, var_weights=weights).fit(
        tol=1e-12, tol_criterion="params"
    )
    return {name: (found.params[name], found.bse[name]) for name in matrix}


def assert_matches(estimates, expected):
    """Means within 0.01 standard errors, and sds within 1%."""
    assert estimates.keys() == expected.keys()
    for name, (mean, error) in expected.items():
        assert abs(estimates[name].mean - mean) < 0.01 * error, name
        assert abs(estimates[name].sd / error - 1) < 0.01, name
