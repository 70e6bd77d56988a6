"""Layouts as a neighbour may send them."""

import pytest

from peer.beliefs.parcel import InvalidParcel
from peer.models.design import Feature, Layout


def test_many_terms_of_one_name_get_short_distinct_names_and_are_refused():
    layout = Layout((Feature("k", ("a",) * 3000),))
    assert len(set(layout.terms)) == 3000 and max(map(len, layout.terms)) < 20
    with pytest.raises(InvalidParcel, match="malformed"):
        Layout.from_json(layout.to_json())
