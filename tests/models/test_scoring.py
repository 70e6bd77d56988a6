import numpy as np
import pandas as pd
import pytest

import peer


def test_the_ece_of_two_classes_shows_a_wrong_base_rate():
    """Too low a risk is overconfident below a half and underconfident above, which can cancel."""
    random = np.random.default_rng(0)
    x = random.normal(size=4000)
    train, test = (
        pd.DataFrame(
            {"x": x, "y": np.where(x + base + random.logistic(size=4000) > 0, "yes", "no")}
        )
        for base in (0, 1.5)
    )
    result = peer.fit(train, "y", test=test)
    gap = (test.y == "yes").mean() - result.predict(test).columns()["p(yes)"].mean()
    scores = next(iter(result.outcome.agents.values())).test
    assert gap > 0.2 and scores["ece"] == pytest.approx(gap, abs=0.005)
