import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

import peer
from peer.data.formats import delimited
from peer.report import progress
from peer.report.graph import graph_figure
from peer.report.history import History
from peer.report.live import live_view
from peer.report.page import report_page
from peer.study.baseline import estimates_alone
from tests.problems import pooled, regression_sites
from tests.regressions import assert_matches, reference, share, table
from tests.report.test_inference import patients

NUMBERS, CLASSES = pooled(regression_sites([60, 60])), table("binary", 200, 1)
HYPOTHESES = {"fair": {"c0": 0.5, "c1": 0.5}, "bent": {"c0": 0.2, "c1": 0.8}}
TAGS = {
    *("body", "h1", "h2", "p", "b", "ul", "li", "div", "span", "section", "figure", "figcaption"),
    *("table", "thead", "tbody", "tr", "th", "td"),
    *(
        "code",
        "dl",
        "dt",
        "dd",
        "svg",
        "g",
        "title",
        "text",
        "line",
        "rect",
        "circle",
        "path",
        "polygon",
        "polyline",
    ),
}


def report(folder, *arguments, **settings):
    """The body, which must be well formed, have only plain elements and draw no NaN."""
    peer.fit(*arguments, out=folder, **settings)
    page = (folder / "report.html").read_text()
    body = ElementTree.fromstring(page[page.index("<body>") : page.rindex("</html>")])
    assert {each.tag for each in body.iter()} <= TAGS
    assert not re.search(r"https?:|url\(|@import", page)
    for each in body.iter():
        assert not any(name.startswith("on") or name in ("src", "href") for name in each.attrib)
        drawn = (value for name, value in each.attrib.items() if name != "aria-label")
        assert not any(re.search("nan|inf", value) for value in drawn)
    return body


def text(body):
    return " ".join(body.itertext())


@pytest.mark.parametrize(
    ("frame", "settings", "expected"),
    [
        (NUMBERS, {"agents": 1}, "How often the interval held"),
        (NUMBERS, {"agents": 20, "test": NUMBERS[:50]}, "50 test rows"),
        (NUMBERS[:3], {"agents": 3, "min_rows": 1}, "too few"),
        (NUMBERS, {"agents": 6, "graph": "line", "rounds": 1}, "Not complete"),
        (CLASSES, {"agents": 3}, "200 rows that it learned from"),
        (table("multinomial", 200, 1), {"agents": 2}, "c2: kind=b"),
        (table("poisson", 200, 1), {"agents": 2, "model": "poisson"}, "small counts"),
        (CLASSES[["y"]], {"agents": 2, "hypotheses": HYPOTHESES}, "bent"),
        *(
            (NUMBERS, {"agents": 3, "algorithm": name, "rounds": 4}, expected)
            for name, expected in {
                "baygo-paper": "Where each agent ended",
                "uniform": "No agent chose",
                "alone": "Where each agent ended",
                "centralised": "centre",
                "diffusion": "gives no intervals",
            }.items()
        ),
    ],
)
def test_every_model_and_algorithm_has_a_report(frame, settings, expected, tmp_path):
    body = report(tmp_path, frame, "y", **settings)
    assert expected in text(body)
    headings = [each[0].text for each in body.findall("section")]
    assert {"Estimates", "Calibration", "Agents"} < {*headings} and headings[
        -1
    ] == "Who followed whom"


def test_a_report_leads_with_what_was_modelled_and_describes_the_rows_used(tmp_path):
    frame = patients().assign(ill=lambda each: each.ill.where(each.index >= 30))
    body = report(
        tmp_path, frame, formula="ill ~ age + C(arm, ref='b')", site="site", privacy="masked"
    )
    head, used = " ".join(text(each) for each in body[:3]), frame[30:]
    for told in (
        "870 of 900 rows, 4 of 4 sites",
        "30 missing ill",
        "ill ~ age",
        "Pooled",
        "Masked",
    ):
        assert told in head
    sections = {each[0].text: each for each in body.findall("section")}
    assert list(sections)[:2] == ["Estimates", "Learning curves"] and "Site by site" not in sections
    cells = {row[0].text: row[1].text for row in sections["Description"].iter("tr")}
    assert cells["age, mean (sd)"] == f"{used.age.mean():.4g} ({used.age.std():.4g})"
    for name, rows in (("ill=1", used.ill == 1), ("arm=b", used.arm == "b")):
        assert cells[name] == f"{rows.sum()} ({rows.mean():.1%})"
    # Each dot of the forest plot is at its ratio, on the logarithmic axis of the labels.
    labels = {float(e.text): float(e.get("x")) for e in sections["Estimates"].iter("text")}
    axis = np.polyfit(list(labels.values()), np.log(list(labels)), 1)
    dots = [float(each.get("cx")) for each in sections["Estimates"].iter("circle")]
    means = peer.load(tmp_path).to_frame()["mean"][1:]
    assert np.polyval(axis, dots) == pytest.approx(means.to_numpy(), abs=0.002)


def test_names_from_the_data_stay_text(tmp_path):
    odd = '</title><script>alert(1)</script>" onload="x'
    frame = CLASSES.rename(columns={"u": odd}).assign(site=[odd, "a&b"] * 100)
    body = report(tmp_path, frame.rename(columns={"y": "<y>"}), "<y>", site="site")
    assert text(body).count(odd) > 5
    assert "<script" not in (tmp_path / "report.html").read_text()


def test_a_site_alone_is_its_own_fit_less_what_has_another_meaning_there():
    frame = table("binary", 600, 2, 0.5)
    sites = {"whole": frame[:300], "no a": frame[300:].query("kind != 'a'")}
    result = peer.fit(sites, "y")
    alone = estimates_alone(result.outcome.plan, beside=result.saved.posterior)
    assert_matches(alone["whole"], reference(sites["whole"]))
    assert list(alone["no a"]) == ["u", "v"]


def test_arrows_point_at_the_neighbours_that_were_followed(tmp_path):
    body = report(tmp_path, share(CLASSES, "iid", 3), "y", graph="line")
    arrows = [each[0].text.split()[:3:2] for each in body.iter("g") if each.get("class") == "arrow"]
    assert sorted(arrows) == [["s0", "s1"], ["s1", "s0"], ["s1", "s2"], ["s2", "s1"]]


@pytest.mark.parametrize("shape", ["ring", "star", "grid", "regular:4"])
def test_a_thousand_agents_each_get_a_place(shape):
    from peer.graph.topologies import named_graph

    graph = named_graph(shape, [f"a{number}" for number in range(1000)])
    followed = {name: {others[0]: 1} for name, others in graph.items()}
    picture = ElementTree.fromstring(graph_figure(graph, followed, dict.fromkeys(graph, 5)))
    places = {(float(each.get("cx")), float(each.get("cy"))) for each in picture.iter("circle")}
    assert len(places) > 950 and np.abs(list(places)).max() < 390


def test_the_history_of_a_long_run_is_thinned_evenly():
    agents = peer.fit(NUMBERS, "y", agents=2).outcome.agents
    history, reports = History(), {name: each.report for name, each in agents.items()}
    for step in range(5000):
        history.record(step, reports)
    gaps = np.diff([each.seconds for each in history.moments])
    assert 100 <= len(gaps) <= 200 and gaps.max() <= 3 * np.median(gaps)


@pytest.mark.parametrize(("name", "terminal"), [("[b]t.csv", True), ("t.csv.gz", False)])
def test_a_long_read_shows_its_progress(name, terminal, tmp_path, monkeypatch):
    NUMBERS.to_csv(tmp_path / name, index=False)
    out = Console(file=io.StringIO(), force_terminal=terminal, width=300, markup=False)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(progress, "console", lambda stderr: out)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with progress.reading_bar():
        peer.fit(tmp_path / name, "y")
    assert name in out.file.getvalue() and "100%" in out.file.getvalue()


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"missing": ("a2",)}, "99% of the data spread,"),
        ({"pending": True}, "all sites heard, still settling,"),
        ({"agreement": "other"}, "all sites heard, still settling,"),
    ],
)
def test_progress_does_not_say_that_a_settling_run_is_done(change, told):
    done = peer.fit(NUMBERS, "y").outcome.agents["a1"].report
    reports = {f"a{n}": done for n in range(20)} | {"a1": replace(done, **change)}
    with live_view(list(reports), None, Console(file=(out := io.StringIO()))) as watch:
        watch(1.0, reports)
    assert told in out.getvalue() and "100%" not in out.getvalue()


def test_the_live_view_has_one_line_of_80_columns_an_agent_and_shows_the_loss(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    done = peer.fit(NUMBERS, "y", agents=2).outcome.agents["a1"].report
    names = [f"St. Bartholomew's Hospital 病院 {n}" for n in range(1000)]
    edge = replace(done.neighbours["a2"], kl=1.234e-15, bytes=123_400_000, state="down")
    quality = {"loss": 0.01234, "validation_loss": 0.05678, "validation_accuracy": 0.9812}
    wide = {"rows": 12_345_678, "rounds": 12_345, "neighbours": {names[1]: edge}}
    report = replace(done, following=names[1], quality=quality, **wide)
    out = Console(file=io.StringIO(), force_terminal=True, width=80, height=24, color_system=None)
    with live_view(names, None, out) as watch:
        watch(1234.5, {name: replace(report, id=name) for name in names})
        lines = out.file.getvalue().splitlines()
    row = r"St. Barthol\S*… +12,345,678 +12345 +St. Barthol\S*… +1.23e-15 +1000/1000 +123.* MB"
    assert len(lines) <= 24 and sum(bool(re.fullmatch(row, line)) for line in lines) == 17
    assert "training loss 0.0123, validation loss 0.0568, validation accuracy 98.1%" in lines


def test_a_report_draws_the_loss_and_the_validation_score_that_agents_gave():
    outcome, history = peer.fit(NUMBERS, "y", agents=1).outcome, History()
    (report,) = (each.report for each in outcome.agents.values())
    for second, quality in enumerate([{}, {"loss": 2.0}, {"loss": 1.0, "validation_rmse": 0.5}]):
        report.quality = quality
        history.record(second, {report.id: report})
    page = report_page(outcome, history)
    parts = "Training loss 1, validation RMSE 0.5.", ">Loss<", ">Root mean square error<", "Agents"
    assert sorted(places := [page.index(each) for each in parts]) == places


def test_test_rows_are_not_judged_by_one_sites_intercept(tmp_path):
    frame = NUMBERS.assign(site=NUMBERS.index % 4, y=NUMBERS.y + 100 * (NUMBERS.index % 4))
    body = report(tmp_path, frame, "y", site="site", test=frame)
    (chart,) = (each for each in body.iter("svg") if "interval held" in each.get("aria-label", ""))
    last = list(chart.iter("circle"))[-1]
    assert float(last.get("cy")) == pytest.approx(
        float(chart.find("line[@class='ideal']").get("y2"))
    )
