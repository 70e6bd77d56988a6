import pytest

from tests.studies.sites import Sites


@pytest.fixture
async def sites_of(tmp_path):
    made = []
    yield lambda *names, **keys: made.append(Sites(tmp_path, *names, **keys)) or made[-1]
    for sites in made:
        await sites.stop()
