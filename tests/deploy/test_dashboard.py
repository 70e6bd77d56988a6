"""The dashboard against Grafana's own models, for the version of Grafana that is deployed."""

import json
from importlib.metadata import version
from itertools import combinations
from typing import get_type_hints

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.cog.runtime import panelcfg_config
from grafana_foundation_sdk.models.dashboard import Dashboard
from pydantic import TypeAdapter

from peer.provision.compose import GRAFANA_IMAGE
from peer.provision.dashboard import dashboard


def assert_typed(model):
    """The models do not check what they are given, so each field is held to its annotation."""
    for name, kind in get_type_hints(type(model)).items():
        value = getattr(model, name)
        TypeAdapter(list[kind], config={"arbitrary_types_allowed": True}).validate_python([value])
        for each in value if isinstance(value, list) else [value]:
            if hasattr(each, "to_json"):
                assert_typed(each)


def assert_kept(ours, theirs):
    if isinstance(ours, dict | list):
        for key in ours if isinstance(ours, dict) else range(len(ours)):
            assert_kept(ours[key], theirs[key])
    else:
        assert ours == theirs


def assert_valid(board):
    """A key that Grafana does not know is lost on the way through its models."""
    register_default_plugins()
    model = Dashboard.from_json(board)
    assert_kept(board, json.loads(JSONEncoder().encode(model)))
    assert_typed(model)
    assert all(each["type"] == "row" or panelcfg_config(each["type"]) for each in board["panels"])


def test_grafana_knows_every_key_and_value():
    series = version("grafana-foundation-sdk").partition("!")[2].rpartition(".")[0]
    assert f":{series}." in GRAFANA_IMAGE
    assert_valid(dashboard())


@pytest.mark.parametrize("word", ["legendFormat", "showLegend", "log", "absolute", "nodeGraph"])
def test_a_misspelt_key_or_value_would_be_found(word):
    with pytest.raises((AssertionError, KeyError, ValueError)):
        assert_valid(json.loads(json.dumps(dashboard()).replace(f'"{word}"', f'"{word}s"')))


def test_panels_fill_their_rows_and_do_not_overlap():
    cells = [
        {(at["x"] + x, at["y"] + y) for x in range(at["w"]) for y in range(at["h"])}
        for at in (panel["gridPos"] for panel in dashboard()["panels"])
    ]
    assert not any(one & other for one, other in combinations(cells, 2))
    height = 1 + max(y for each in cells for _, y in each)
    assert set().union(*cells) == {(x, y) for x in range(24) for y in range(height)}
