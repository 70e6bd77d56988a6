"""A masked study's model, summed stage by stage with no network and no masks."""

from peer.beliefs.parcel import Parcel
from peer.models.descriptive.procedure import Disclosure
from peer.models.staged import agree, fit_of
from peer.study.plan import plan_network
from peer.study.settings import parse
from peer.totals.double_double import DoubleDouble


def fitter(frame, **options):
    """Gives the fit at a floor, with noise that is keyed by a secret."""
    plan = plan_network(parse({"site": "site", "target": "y", **options}), [frame])

    def fit(min_rows, secret=""):
        models = []
        for name, site in plan.sites.items():
            disclosure = Disclosure(min_rows, True, name, len(plan.sites), secret=secret)
            models.append(plan.study.model.at_site(plan.study.schema, disclosure).model)
            models[-1].add(site.rows)
        shape, state = agree([each.shape() for each in models]), Parcel()
        stages = [each.in_stages(shape) for each in models]
        while not state.facts.get("final"):
            total = sum(each.addend(state).high for each in stages)
            stages[0].check(state := stages[0].advance(state, DoubleDouble.of(total)))
        return fit_of(models[0], state)

    return fit
