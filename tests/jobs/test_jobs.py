import asyncio
import json
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import peer
from peer.cli.main import _terminate, baygo
from peer.models.neural.store import DatasetOpener
from peer.runtime.study_client import _is_stuck
from peer.study.reports import AgentReport
from tests.jobs.folders import write_bars
from tests.networks import linear
from tests.studies.sites import Sites

QUICK = {"batch": 16, "local_steps": 5, "rounds": 10}
BARS = "tests.jobs.folders:Bars"


def points(classes, rows=40, seed=0):
    """Class c lies about the c-th axis."""
    random = np.random.default_rng(seed)
    labels = random.choice(classes, rows)
    inputs = 4 * np.eye(3)[labels] + random.normal(size=(rows, 3)) / 2
    return TensorDataset(torch.tensor(inputs), torch.tensor(labels))


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(12, 3)

    def forward(self, *, mask, tokens):
        return SimpleNamespace(logits=(self.words(tokens) * mask[..., None]).mean(1))


def sentences(topics, seed):
    random = np.random.default_rng(seed)
    return [
        {"tokens": 4 * topic + random.integers(4, size=random.integers(1, 6)), "topic": topic}
        for topic in random.choice(topics, 40)
    ]


def padded(items):
    tokens = pad_sequence([torch.tensor(each["tokens"]) for each in items], True, -1)
    topics = {"topic": [each["topic"] for each in items]} if "topic" in items[0] else {}
    return {"tokens": tokens.clamp(min=0), "mask": tokens >= 0, **topics}


def test_named_inputs_of_any_length_are_collated_and_passed_as_keywords(tmp_path):
    job = peer.Job(Words, collate=padded, scores={"last": lambda p, classes: (classes == 2).sum()})
    sites, test = {"a": sentences([0, 1], 0), "b": sentences([1, 2], 1)}, sentences([0, 1, 2], 2)
    result = peer.fit(sites, "topic", factory=job, test=test, learning_rate=0.3, **QUICK)
    for agent in result.outcome.agents.values():
        assert agent.test["accuracy"] > 0.9
        assert agent.test["last"] == sum(each["topic"] == 2 for each in test)
    result.save(path := tmp_path / "words.safetensors")
    answer = peer.load(path, factory=job).predict([{"tokens": [9, 10]}, {"tokens": [0]}])
    assert list(answer.columns()["class"]) == ["2", "0"]


class Numbered(Dataset):
    """As torchvision's folders are: each numbers the classes that it has from 0."""

    def __init__(self, *held):
        self.classes = [["ant", "bee", "cow"][each] for each in held]
        self.inputs, labels = points(held).tensors
        self.targets = [held.index(each) for each in labels]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, position):
        return self.inputs[position], self.targets[position]


def test_sites_that_number_their_classes_differently_go_by_the_names():
    sites = [Numbered(0, 1), Subset(Numbered(1, 2), range(30))]
    result = peer.fit(sites, factory=linear, learning_rate=0.1, **QUICK)
    assert list(result.predict(4 * np.eye(3)).columns()["class"]) == ["ant", "bee", "cow"]


def test_a_data_set_is_read_only_as_it_is_needed():
    class Endless(Dataset):
        targets, reads = np.arange(300_000) % 2, 0

        def __len__(self):
            return len(self.targets)

        def __getitem__(self, position):
            self.reads += 1
            return torch.full((3,), position % 2 - 0.5), position % 2

    job = peer.Job(linear, loss=partial(functional.cross_entropy, reduction="none"))
    result = peer.fit(rows := Endless(), factory=job, **QUICK)
    assert result.outcome.rows_used == 300_000 and 16 * 5 * 10 <= rows.reads < 30_000


@pytest.mark.parametrize(
    "make",
    [
        lambda source, augment: points([0, int(augment)]),
        lambda source, training=False: points([0, int(training)]),
        lambda source, rows=40, *, training: points([0, int(training)], rows),
    ],
)
def test_a_jobs_dataset_is_told_of_training_however_it_asks(make):
    store = DatasetOpener(peer.Job(linear, make)).open("north")
    assert store.read(np.arange(40))[1].levels == ("0",)
    assert store.read(np.arange(40), training=True)[1].levels == ("0", "1")


def test_a_launched_agent_refuses_rows_that_have_changed_their_order():
    rows = DatasetOpener().open(points([0, 1, 2])).rows()[5:]
    assert len(DatasetOpener().open(points([0, 1, 2])).reopened(rows)) == 35
    with pytest.raises(peer.BaygoError, match="must not shuffle"):
        DatasetOpener().open(Subset(points([0, 1, 2]), range(39, -1, -1))).reopened(rows)


def test_a_jobs_loss_and_optimiser_find_a_quantile_in_the_targets_own_units():
    values = np.random.default_rng(0).exponential(10, 600)
    made = []

    def pinball(outputs, targets):
        return torch.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))

    def optimiser(parameters):
        made.append(torch.optim.SGD(parameters, lr=8))
        return made[-1]

    job = peer.Job(linear, loss=pinball, optimiser=optimiser)
    sites = [TensorDataset(torch.zeros(300, 1), torch.tensor(v)) for v in np.split(values, 2)]
    result = peer.fit(sites, factory=job, local_steps=10, rounds=10, prior_variance=1e4)
    assert result.predict(np.zeros((1, 1))).prediction.mean == pytest.approx(
        np.quantile(values, 0.9), rel=0.1
    )
    assert sum(0 < each.param_groups[0]["lr"] < 2 for each in made) == 2
    assert "no known likelihood" in " ".join(result.notes)


@pytest.mark.parametrize("form", ["table", "arrays", "data set"])
def test_several_targets_each_get_their_own_predictions(form):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 2))
    y = x @ [[100, 0], [0, -1]] + [500, 0] + random.normal(size=x.shape) * [10, 0.1]
    new, names = np.array([[1.0, 0], [0, 1]]), ["y1", "y2"]
    if form == "table":
        table = {"u": x[:, 0], "v": x[:, 1], "dose": y[:, 0], "delay": y[:, 1]}
        given, names = (
            {"data": table, "target": ["dose", "delay"], "test": table},
            ["dose", "delay"],
        )
        given["where"] = "u < 9"
    elif form == "arrays":
        given = {"data": x, "target": y, "test": (x, y)}
    else:
        items = [(row, list(targets)) for row, targets in zip(x, y, strict=True)]
        given, names = {"data": {"a": items[:200], "b": items[200:]}}, ["label1", "label2"]
        given["test"] = items
    result = peer.fit(**given, agents=2, factory=linear, learning_rate=0.1, **QUICK)
    found, scores = result.predict(new).columns(), result.outcome.best_informed.test
    for name, means, sd in zip(names, ([600, 500], [0, -1]), (10, 0.1), strict=True):
        assert found[f"mean({name})"] == pytest.approx(means, abs=sd)
        assert (sd / 2 < found[f"sd({name})"]).all() and (found[f"sd({name})"] < 3 * sd).all()
        assert scores[f"rmse({name})"] == pytest.approx(sd, rel=0.25)


def at_the_odd_site(fault):
    """A module that has the fault only for the large inputs of one site."""

    class Faulty(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            return fault(outputs) if inputs.max() > 50 else outputs

    return {"module": lambda: Faulty(3, 3)}


def loss_that(fault):
    def loss(outputs, targets):
        losses = functional.cross_entropy(outputs, targets, reduction="none")
        return fault(losses) if (targets == 2).all() else losses

    return {"loss": loss}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (at_the_odd_site(lambda outputs: 1 / 0), "the module failed: ZeroDivisionError"),
        (at_the_odd_site(lambda outputs: sys.exit(3)), "RuntimeError: it called sys.exit(3)"),
        (at_the_odd_site(lambda outputs: outputs[:, :2]), "must give 3 outputs for each row"),
        (at_the_odd_site(lambda outputs: outputs[:1]), "gives 1 rows for a batch"),
        (at_the_odd_site(lambda outputs: (outputs,)), "not tuple"),
        (at_the_odd_site(lambda outputs: outputs * torch.nan), "the module gives NaN"),
        (at_the_odd_site(lambda outputs: outputs + (0 * outputs).sqrt()), "the gradient is NaN"),
        (loss_that(lambda losses: losses.mean()), "a value for each row"),
        (loss_that(lambda losses: losses * torch.nan), "the job's loss gives NaN"),
        (loss_that(lambda losses: {}["weights"]), "the job's loss failed: KeyError: 'weights'"),
        ({"dataset": lambda name: {}[name]}, "the job's dataset failed: KeyError: 'nowhere'"),
    ],
)
def test_a_job_that_fails_at_one_site_is_named_and_the_others_go_on(parts, cause):
    odd = TensorDataset(torch.full((20, 3), 100.0), torch.full((20,), 2))
    sites = {"a": points([0, 1]), "odd": "nowhere" if "dataset" in parts else odd}
    sites["c"] = points([1, 2, 0], seed=1)
    job, test = peer.Job(**{"module": linear} | parts), points([0, 1, 2], seed=2)
    result = peer.fit(sites, factory=job, test=test, graph="line", learning_rate=0.1, **QUICK)
    (problem,) = result.outcome.problems
    assert problem.startswith("odd goes on without its rows") and cause in problem
    assert not result.complete and result.outcome.rows_used == 80
    # Only the failed site's relaying can have brought `a` the third class.
    assert result.outcome.agents["a"].test["accuracy"] > 0.9


def test_an_exit_in_the_users_code_is_named_but_a_termination_goes_through(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text("import sys\nsys.exit('usage: script FILE')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(peer.BaygoError, match=r"cannot be imported.*usage: script FILE"):
        peer.fit({"a": points([0, 1])}, model="script:job")
    with pytest.raises(SystemExit, match="143"):
        peer.fit({"a": points([0, 1])}, factory=lambda: _terminate(signal.SIGTERM, None))


def test_a_score_that_fails_costs_no_result():
    job = peer.Job(linear, scores={"f1": lambda *both: 1 / 0})
    result = peer.fit({"a": points([0, 1])}, factory=job, test=points([0, 1]), rounds=1)
    assert "a cannot score the test rows: the job's score 'f1' failed" in " ".join(result.notes)
    assert result.complete


class Stream(IterableDataset):
    def __iter__(self):
        yield torch.zeros(3), 0


def longest_first(items):
    return torch.utils.data.default_collate(sorted(items, key=lambda item: -item[1]))


@pytest.mark.parametrize(
    ("data", "parts", "message"),
    [
        (Stream(), {}, "give a map-style data set"),
        (DataLoader(points([0, 1])), {}, "give the DataLoader's `dataset`"),
        (TensorDataset(torch.zeros(5, 3)), {}, r"must be \(input, target\)"),
        (TensorDataset(torch.zeros(5, 3), torch.full((5,), torch.nan)), {}, "NaN"),
        ({"a": [(np.zeros(3), 0), (np.zeros(4), 1)]}, {}, "with no `collate`"),
        ({"a": points([0, 1]), "b": [(np.zeros(4), 1)]}, {}, r"shape \(4,\) and a class at b"),
        (points([0, 1]), {"collate": longest_first}, "keep the rows in their order"),
        (points([0, 1]), {"module": nn.Linear(3, 2)}, "makes the module"),
        (points([0, 1]), {"scores": {"rows": len}}, "another name"),
        (points([0, 1]), {"optimiser": lambda parameters: None}, "gave NoneType"),
        (points([0, 1]), {"loss": lambda *both: 1 / 0}, "a1 goes on without.*ZeroDivision"),
    ],
)
def test_what_cannot_work_anywhere_is_refused_with_its_cause(data, parts, message):
    with pytest.raises(peer.BaygoError, match=message):
        peer.fit(data, factory=peer.Job(**{"module": linear} | parts), **QUICK)


def test_real_processes_read_their_folders_and_outlive_a_job_that_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bars("north", {"across": 12, "down": 12})
    write_bars("south", {"down": 12, "rising": 12})
    write_bars("west", {"across": 12})
    write_bars("test", {"across": 3, "down": 3, "rising": 3}, seed=1)
    options = f"--model {BARS} --test test --out out --batch 8 --local-steps 3 --rounds 8"
    done = CliRunner().invoke(baygo, f"run north south west {options}")
    result = json.loads(Path("out/result.json").read_text())
    (problem,) = result["problems"]
    assert problem.startswith("west goes on without its rows") and "KeyError: 'lens'" in problem
    assert done.exit_code and result["rows_used"] == 48
    assert all(agent["test"]["accuracy"] == 1 for agent in result["agents"][:2])


async def test_a_submitted_job_learns_from_the_folders_that_sites_offer(tmp_path, caplog):
    caplog.set_level("INFO", "peer")
    write_bars(tmp_path / "north", {"across": 12, "down": 12})
    write_bars(tmp_path / "south", {"down": 12, "rising": 12})
    write_bars(tmp_path / "new", {"across": 1, "down": 1, "rising": 1}, seed=1)
    (tmp_path / "north" / "down" / "empty.png").touch()
    sites = Sites(tmp_path, "ab")
    try:
        for name, folder in (("a", "north"), ("b", "south")):
            await sites.start(name, allow_modules=[BARS], data_sets={"scans": tmp_path / folder})
        small = {"batch": 8, "local_steps": 3, "rounds": 8}
        await sites.operator.submit("bars", data_set="scans", model=BARS, **small)
        result = await sites.operator.result("bars")
        unscored, _ = await sites.operator.outcome("bars", False, test=str(tmp_path / "new"))
        scored, _ = await sites.operator.outcome("bars", False, BARS, test=str(tmp_path / "new"))
    finally:
        await sites.stop()
    assert result.complete and scored.best_informed.test["wrong"] == 0
    assert "down/empty.png" in caplog.text
    assert not unscored.best_informed.test and "--model" in unscored.plan.notes[-1]
    answer = result.saved.with_model(BARS).predict(tmp_path / "new")
    assert list(answer.columns()["class"]) == ["across", "down", "rising"]


def test_a_caller_waits_for_the_sites_that_train_on_after_one_has_failed():
    resting = AgentReport.idle("north")
    training = replace(resting, phase="computing")
    failed = replace(training, id="west", problems=("its job raised",))
    assert not _is_stuck([training, failed], is_stream=False)
    assert _is_stuck([resting, failed], is_stream=False)
    assert _is_stuck([training, failed], is_stream=True)


async def test_a_running_agent_predicts_several_targets_as_its_result_does(tmp_path):
    sites = Sites(tmp_path, "ab")
    (new := tmp_path / "new.csv").write_text("age,sex,died,visits\n40,f,0,1\n,m,0,1\n70,m,1,2\n")
    try:
        await sites.start()
        small = {"hidden": 4, "local_steps": 2, "rounds": 2}
        result = await sites.ask("two", target="cost,days", **small)
        command = f"predict {tmp_path / 'hq'} {new} --study two --id a --out {tmp_path / 'out.csv'}"
        await asyncio.to_thread(CliRunner().invoke, baygo, command, catch_exceptions=False)
    finally:
        await sites.stop()
    found, expected = pd.read_csv(tmp_path / "out.csv"), result.predict(new).columns()
    assert {"mean(cost)", "upper(days)"} < expected.keys()
    for name, values in expected.items():
        assert found[name].to_numpy() == pytest.approx(values, nan_ok=True)


def test_a_fit_leaves_torchs_global_generator_alone():
    """A stray draw could give another agent in the process other initial weights."""
    before = torch.get_rng_state()
    peer.fit({"a": points([0, 1])}, factory=lambda: nn.Linear(3, 2), rounds=1)
    assert torch.equal(torch.get_rng_state(), before)
