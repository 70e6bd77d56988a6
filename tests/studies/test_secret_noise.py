"""Noise that followed from the rows alone would let a member test guesses at a small site's."""

from peer.models.descriptive.procedure import ProceduralModel
from peer.models.site_effects.blurring import OwnNoise
from tests.studies.sites import patients


async def test_sites_with_one_and_the_same_row_add_other_noise(sites_of, monkeypatch):
    drawn = {OwnNoise: set(), ProceduralModel: set()}
    for kind, found in drawn.items():

        def noting(self, *purpose, draw=kind.random, found=found):
            if len(self.rows) == 1:
                found.add(self._secret)
            return draw(self, *purpose)

        monkeypatch.setattr(kind, "random", noting)
    sites = sites_of("abcd")
    sites.tables |= {"c": patients(3, 1), "d": patients(3, 1)}
    await sites.start()
    assert (await sites.ask("line", formula="cost ~ age", model="linear")).complete
    assert (await sites.ask("table", features="days", model="describe")).complete
    assert [len(each) for each in drawn.values()] == [2, 2]
