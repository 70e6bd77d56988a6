import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import pytest

from tests.faults.cluster import Cluster


@pytest.fixture
async def cluster_of(tmp_path):
    clusters = []

    def make(*arguments, **options):
        clusters.append(Cluster(tmp_path / f"cluster{len(clusters)}", *arguments, **options))
        return clusters[-1]

    yield make
    for cluster in clusters:
        await cluster.stop()
