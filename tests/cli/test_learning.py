import json
import os
import pty
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
import statsmodels.api as sm

from peer.data.sensors import TRUTH
from peer.errors import BaygoError
from peer.study.files import read_settings
from peer.study.plan import plan_agent
from tests.problems import design

TABLE = ("table.csv", "--target", "y")


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_json_has_every_agent_at_least_squares(baygo, table, command):
    result = json.loads(baygo(command, *TABLE, "--agents", 6, "--split", "paper", "--json").stdout)

    expected = sm.OLS(table.y, design(table)).fit()
    assert result["complete"] and result["seconds"] > 0 and result["bytes"] > 0
    assert [agent["rows"] for agent in result["agents"]] == [72, 4, 4, 4, 3, 3]
    for agent in result["agents"]:
        slope = agent["coefficients"]["x1"]
        assert slope["mean"] == pytest.approx(expected.params.iloc[2])
        assert slope["sd"] == pytest.approx(expected.bse.iloc[2] * (87 / 85) ** 0.5)


def test_body_fat_in_twelve_processes(baygo, data_dir):
    options = "--target", "bodyfat", "--features", "abdomen", "--agents", 12, "--graph", "ring"
    result = json.loads(baygo("run", data_dir / "bodyfat.csv", *options, "--json").stdout)

    rows = pd.read_csv(data_dir / "bodyfat.csv")
    expected = sm.OLS(rows.bodyfat, sm.add_constant(rows.abdomen)).fit().params["abdomen"]
    slopes = [agent["coefficients"]["abdomen"]["mean"] for agent in result["agents"]]
    assert slopes == pytest.approx([expected] * 12, rel=1e-8)


def test_the_demo_shows_each_agent_alone_the_network_and_the_truth(baygo):
    lines = baygo("demo").stdout.splitlines()
    assert sum(" alone " in line for line in lines) == 12
    assert [line.split()[0] for line in lines[15:17]] == ["network", "truth"]
    assert max(map(len, lines)) <= 80
    for name, truth in TRUTH.items():
        mean, sd = next(map(float, line.split()[1:3]) for line in lines if line.startswith(name))
        assert abs(mean - truth) < 3 * sd < abs(truth) / 4


def test_a_terminal_gets_the_live_view(tmp_path, table):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "peer", "simulate", *TABLE, "--agents", "4"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    environment.pop("TTY_COMPATIBLE", None)
    shown = b""
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # how Linux ends a terminal's output
            os.close(ours)
    for expected in ("follows", "KL", "data of", "95% interval", "Complete"):
        assert expected in shown.decode()


def test_a_simulation_repeats_bit_for_bit_and_the_seed_changes_it(baygo, table):
    def output(seed, hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        options = "--agents", 9, "--seed", seed, "--json"
        return baygo("simulate", *TABLE, *options, env=environment).stdout

    assert output(1, "1") == output(1, "2") != output(2, "1")


def test_small_models_never_import_torch(baygo, table):
    done = baygo("run", *TABLE, "--agents", 2, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "grpc" in imported and "torch" not in imported


def test_the_users_own_limit_on_rounds_is_no_failure_but_says_who_is_missing(baygo, table):
    done = baygo("simulate", *TABLE, "--agents", 9, "--graph", "line", "--rounds", 1, "--json")
    assert not json.loads(done.stdout)["complete"]
    assert "a9" in done.stderr and "missing" in done.stderr


def test_an_incomplete_result_fails(baygo, table):
    done = baygo("simulate", *TABLE, "--agents", 3, "--algorithm", "alone", "--json", status=1)
    assert json.loads(done.stdout)["missing"] == ["a1", "a2", "a3"]


def test_files_give_the_settings_the_graph_and_the_hypotheses(baygo, table, tmp_path):
    (tmp_path / "edges.csv").write_text("Source;Target\nA1;a3\na3;a2\n")
    (tmp_path / "lines.csv").write_text("name,intercept,x0\nflat,1.5,0\nsteep,1.5,50\n")
    (tmp_path / "net.toml").write_text(
        'data = "table.csv"\ntarget = "y"\nfeatures = ["x0"]\nagents = 3\ngraph = "edges.csv"\n'
        'hypotheses = "lines.csv"\nnoise = 2\n'
    )
    agents = json.loads(baygo("run", "net.toml", "--json").stdout)["agents"]
    assert [list(agent["followed"]) for agent in agents] == [["a3"], ["a3"], ["a1", "a2"]]
    assert agents[0]["hypotheses"] == {"flat": 1.0, "steep": 0.0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv", "--target", "y"], "nowhere.csv"),
        (["table.csv", "--target", "z"], "z"),
        ([*TABLE, "--agents", "0"], "agent"),
        ([*TABLE, "--agents", "2.5"], "whole number"),
        ([*TABLE, "--split", "paper"], "needs --agents"),
        ([*TABLE, "--no-intercept"], "--intercept is for"),
        ([*TABLE, "--rounds", "few"], "--rounds"),
        ([*TABLE, "--graph", "torus"], "torus"),
        ([*TABLE, "--agents", "5", "--graph", "regular:3"], "5 agents 3 neighbours"),
        ([*TABLE, "--model", "forest"], "forest"),
        ([*TABLE, "--model", "poisson"], "needs counts"),
        ([*TABLE, "--until-accuracy", "0.9"], "--test"),
        (["nowhere.toml"], "cannot read nowhere.toml"),
    ],
)
def test_bad_input_gets_one_message(baygo, table, arguments, message):
    done = baygo("run", *arguments, "--json", status=1)
    errors = [line for line in done.stderr.splitlines() if line.startswith("Error: ")]
    assert len(errors) == 1 and message in errors[0] and not done.stdout


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm", "sigkill"])
def test_no_process_outlives_the_launcher(start, table, how):
    launcher = start("run", *TABLE, "--agents", 4, "--algorithm", "uniform", "--rounds", 10**8)
    while "4/4 agents up" not in (line := launcher.stderr.readline()):
        assert line
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) >= 4

    if how == "ctrl-c":
        os.killpg(launcher.pid, signal.SIGINT)
    else:
        launcher.send_signal(signal.SIGTERM if how == "sigterm" else signal.SIGKILL)
    _, errors = launcher.communicate(timeout=60)

    assert launcher.returncode != 0 and "Traceback" not in errors
    deadline = time.monotonic() + 60
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_only_the_same_run_writes_into_a_history_again(command, table):
    same = *TABLE, "--agents", 2, "--history", "kept", "--out", "result"
    command("run", *same)
    command("run", *same)
    other = *TABLE, "--agents", 3, "--out", "other"
    command("run", *other)
    for again in ("simulate", *same), ("run", *other, "--history", "kept"):
        with pytest.raises(BaygoError, match="holds another run's history"):
            command(*again)
    assert not os.path.exists("kept/a3")


def test_the_agents_table_leaves_out_no_agents_own_columns(command, table):
    table["high"] = table.y > table.y.median()
    for name in ("x0", "x1"):
        table[[name, "high"]].to_csv(f"sees_{name}.csv", index=False)
    options = "--target", "high", "--algorithm", "social", "--stream", "table.csv"
    printed = command("simulate", "sees_x0.csv", "sees_x1.csv", *options).stdout
    assert printed.splitlines()[0].split()[-3:] == ["intercept", "x0", "x1"]


def test_a_point_estimate_is_not_called_a_posterior(command, table):
    options = "--agents", 2, "--algorithm", "diffusion", "--rounds", 10
    assert "The estimate of a1:" in command("simulate", *TABLE, *options).stdout


def test_init_says_whether_an_agent_must_be_given_its_file(command, table):
    assert command("init", "with", *TABLE, "--agents", 2).stdout.endswith("--id a1\n")
    printed = command("init", "without", "--target", "y", "--agents", "St Olaf,b").stdout
    assert printed.endswith("--id 'St Olaf' --data FILE\n")
    with pytest.raises(BaygoError, match="name the file of b with --data"):
        plan_agent(read_settings("without"), "b")
