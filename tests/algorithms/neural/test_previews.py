"""A long run shares a model early, and is neither held up nor changed in the end by that."""

import pytest

from peer.algorithms.neural import budget
from peer.models.scoring import score
from peer.sim.simulator import Faults, Simulation
from tests.networks import blobs, disjoint_sites, neural_plan, same_model

TEST = blobs(500, seed=99)


@pytest.fixture(autouse=True)
def cheap_previews(monkeypatch):
    """A model that is large enough for them would take a minute to train."""
    monkeypatch.setattr(budget, "_PREVIEW", 0)


def answers(run):
    return [each.learner.rule.posterior() for each in run.agents.values()]


def run_until(run, condition):
    while not condition():
        assert run.now < 200
        run.run_until(run.now + 0.002)


def notes(run):
    return run.reports()["s0"].notes


def has_preview(run):
    return all(getattr(each, "last_layer", None) for each in answers(run))


@pytest.mark.parametrize("privacy", ["open", "masked"])
def test_all_hold_one_good_model_early_and_say_that_it_is_not_the_last(privacy):
    run = Simulation(neural_plan(disjoint_sites([300, 200, 250]), TEST, privacy=privacy), Faults())
    run_until(run, lambda: has_preview(run))
    preview, report = answers(run)[0], run.reports()["s1"]
    assert same_model(answers(run)) and score(preview, run.plan.test)["accuracy"] > 0.97
    assert report.pending and report.quality["progress"] < 0.25 and "preview" in report.notes[-1]
    run.crash("s0")
    run.start("s0")
    run_until(run, lambda: has_preview(run))
    assert same_model([preview, *answers(run)])
    outcome = run.run()
    assert outcome.complete and not same_model([preview, outcome.agents["s0"].posterior])
    assert not any("preview" in note for note in outcome.agents["s1"].report.notes)


def test_training_goes_on_everywhere_when_a_site_falls_during_a_preview():
    run = Simulation(neural_plan(disjoint_sites([300, 200, 250, 200]), graph="line"), Faults())
    run_until(run, lambda: run.agents["s2"].learner.rule._is_paused)
    run.crash("s3")
    run.run_until(run.now + 100)
    assert run.reports()["s0"].quality["progress"] == 1 and not has_preview(run)
    run.start("s3")
    assert run.run().complete


def test_status_names_the_site_that_a_preview_waits_for():
    run = Simulation(neural_plan(disjoint_sites([300, 200, 250])))
    run.agents["s1"].learner.rule._models.adopt = lambda _: None
    run_until(run, lambda: "training pauses for a preview, which waits for s1" in notes(run))


def test_training_goes_on_when_a_neighbours_payloads_cannot_be_read():
    run = Simulation(neural_plan(disjoint_sites([300, 200, 250])))
    run_until(run, lambda: run.reports()["s0"].quality.get("progress", 0) > 0.01)
    run.agents["s1"].learner._serve = lambda *_: b"junk"
    run_until(run, lambda: run.reports()["s0"].quality["progress"] > 0.3)


def test_a_preview_is_not_repeated_for_rows_that_arrive_during_it():
    plan = neural_plan({"s0": blobs(300), "s1": blobs(200, seed=1)})
    run = Simulation(plan)
    models = run.agents["s0"].learner.rule._models
    run_until(run, lambda: models.adoption)
    first = models.adoption
    run.instruct("s1", plan.sites["s0"].rows[:3])
    run_until(run, lambda: models.adoption is not first)
    assert (models.adoption.rows, models.adoption.preview) == (503, 2)


def test_a_preview_is_no_turn_for_a_stream_to_restart_training():
    plan = neural_plan({"s0": blobs(300), "s1": blobs(300, seed=1)})
    run, batch = Simulation(plan), plan.sites["s1"].rows[:1]
    while run.reports()["s0"].quality["progress"] < 0.9:
        assert run.now < 10
        run.instruct("s1", batch)
        run.run_until(run.now + 0.02)
    assert has_preview(run)


def test_the_trained_body_answers_when_the_second_preview_cannot_be_made():
    run = Simulation(neural_plan(disjoint_sites([300, 200, 250]), local_steps=2), Faults())
    run_until(run, lambda: has_preview(run))
    run.crash("s0")
    run.run_until(run.now + 100)
    assert not any(each.last_layer for each in answers(run))
    assert not any("preview" in note for note in run.reports()["s1"].notes)
