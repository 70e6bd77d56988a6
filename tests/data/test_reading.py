"""What reading a file costs, and what happens when the system cannot bear it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import peer
from peer.data.columns import Columns
from peer.data.formats import delimited, engine
from peer.data.sources import load
from peer.errors import BaygoError
from peer.models.posterior import Numbers
from peer.models.predictions import Answer


@pytest.mark.parametrize("classes", [("0", "1"), ("5.0", "10.0"), ("no", "yes")])
def test_a_run_parses_each_row_once(classes, table, monkeypatch):
    random = np.random.default_rng(0)
    codes = random.choice(["007", "1.10", "V10", "V20", "E30"], 300)
    rows = zip(random.normal(size=300), codes, random.choice(classes, 300), strict=True)
    body = "".join(f"{x:.2f},{code},{y}\n" for x, code, y in rows)
    parsed, piped = [], engine.piped
    monkeypatch.setattr(engine, "piped", lambda block: parsed.append(block) or piped(block))
    result = peer.fit(table("x,code,y\n" + body), "y", agents=2)
    assert b"".join(parsed) == body.encode()
    assert set(result.saved.columns.categorical) == {"code", "y"}


def test_side_tables_and_a_stream_for_several_sites_are_parsed_once(table, monkeypatch):
    rows = "".join(f"{n % 7},{n % 5},{'ab'[n % 2]}\n" for n in range(40))
    bodies = {"rows": rows, "stream": "1,,a\n2,3,b\n,4,\n", "views": "north,u\nsouth,v\n"}
    headers = {"rows": "u,v,y\n", "stream": "u,v,y\n", "views": "site,features\n"}
    paths = {name: table(headers[name] + body, f"{name}.csv") for name, body in bodies.items()}
    parsed, piped = [], engine.piped
    monkeypatch.setattr(engine, "piped", lambda block: parsed.append(block) or piped(block))
    peer.fit(paths.pop("rows"), "y", agents="north,south", algorithm="social", **paths)
    assert sorted(parsed) == sorted(body.encode() for body in bodies.values())


def test_fortrans_exponents_are_numbers_and_codes_like_them_are_not(table, plain):
    path = table("k,y\n" + "1D2,1.5D+02\n3D4,-2.5d-01\n1D2,1.0D+00\n")
    rows = plain(load([path], Columns("y")).sites[0].rows)
    assert rows == {"k": ["1D2", "3D4", "1D2"], "target": [150, -0.25, 1]}


def test_totals_are_refused_above_other_summaries_too(table):
    values = np.random.default_rng(0).integers(1, 50, (30, 2))
    rows = [*values, values.sum(axis=0), values.mean(axis=0), values.std(axis=0)]
    with pytest.raises(BaygoError, match="row 31, holds totals"):
        load([table("x,y\n" + "".join(f"{x:g},{y:g}\n" for x, y in rows))], Columns("y"))


def test_an_answer_keeps_its_problems_over_a_table_with_gaps():
    answer = Answer(Numbers(*np.ones((4, 1))), problems=("north has lost rows",))
    assert answer.over(np.array([False, True])).problems == ("north has lost rows",)


def test_labels_that_look_like_numbers_stay_as_written(table, plain):
    codes = ["007", "V1", "1.10", "V2", "1.1", "V3", "V1"] * 3
    (site,) = load([table("k,y\n" + "".join(f"{k},1\n" for k in codes))], Columns("y")).sites
    assert plain(site.rows)["k"] == codes


def test_words_after_a_long_run_of_numbers_are_labels_only_on_request(table, plain, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 200)
    codes = [f"{n:03}" for n in range(30)] + [f"V{n}" for n in range(40)] * 3
    path = table("k,y\n" + "".join(f"{code},1\n" for code in codes))
    with pytest.raises(BaygoError, match=r"row 31.*--categorical"):
        load([path], Columns("y"))
    assert plain(load([path], Columns("y", categorical=("k",))).sites[0].rows)["k"] == codes


@pytest.mark.skipif(sys.platform != "linux", reason="Others do not enforce the limit.")
@pytest.mark.parametrize("spare_mib", [24, 160])
def test_more_rows_than_memory_are_refused(spare_mib, table):
    code = f"""
import resource, sys, duckdb, psutil
from peer.data.sources import BaygoError, Columns, load
limit = psutil.Process().memory_info().vms + ({spare_mib} << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    load([sys.argv[1]], Columns("y"))
except BaygoError as error:
    print(error)
"""
    path = table("a,b,c,y\n" + "1,2,3,4\n" * 6_000_000)
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert "not enough memory" in done.stdout and not done.stderr


def test_the_commands_take_a_tables_encoding_and_names_in_any_locale(table, tmp_path):
    def baygo(*arguments):
        ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        command = [sys.executable, "-m", "peer", *arguments]
        return subprocess.check_output(command, env=os.environ | ascii_only, text=True)

    rows = "".join(f"{k};{y + e}\n" for k, y in (("a", 1), ("\xe9", 5)) for e in (-1, 0, 1) * 5)
    data, out = table(rows.encode("cp1252")), str(tmp_path / "out")
    baygo("simulate", data, "--names=k,y", "--encoding=latin1", "--target=y", "--model=linear",
          "--out", out)  # fmt: skip
    new = table("1,\xe9\n".encode(), "new.csv")
    printed = baygo("predict", out, new, "--json", "--names=id,k", "--encoding=utf-8")
    assert json.loads(printed)["predictions"][0]["mean"] == pytest.approx(5, abs=0.01)
    by_header = peer.load(out).predict(table("k\n\xe9\n".encode("utf-16"), "new.txt"))
    assert by_header.columns()["mean"] == pytest.approx([5], abs=0.01)
