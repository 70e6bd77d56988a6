import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import pytest

from tests.faults.crew import Crew


@pytest.fixture
async def crew_of(tmp_path):
    crews = []

    def make(*arguments, **options):
        crews.append(Crew(tmp_path / f"crew{len(crews)}", *arguments, **options))
        return crews[-1]

    yield make
    for crew in crews:
        await crew.stop()
