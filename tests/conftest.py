import os

# Before numpy loads: the tests run many agents side by side on few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    # Shrinking a failed network takes many minutes.
    phases=[Phase.explicit, Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    if "BAYGO_DATA_DIR" not in os.environ:
        pytest.skip("BAYGO_DATA_DIR does not name a folder with the public data sets")
    return Path(os.environ["BAYGO_DATA_DIR"])
