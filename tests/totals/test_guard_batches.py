"""Rows that are sent to running studies, beside what the site's other studies have had."""

import pytest

from peer.errors import BaygoError
from tests.totals.members import patients
from tests.totals.test_guard import one_order_of_padding, planned  # noqa: F401

TABLE = patients(1000)


@pytest.fixture
def study(tmp_path):
    """Starts one on the first rows of the table. Gives its plan, and a way to send it others."""

    def start(features, rows=500):
        plan = planned(TABLE[:rows], state=tmp_path, features=features)
        every = planned(TABLE, features=features).sites["site"].rows

        def send(first, last, replaces=False):
            middle = (first + last) // 2
            parts = [each for each in (every[first:middle], every[middle:last]) if len(each)]
            plan.admit_batch(lambda: iter(parts), replaces)

        return plan, send

    return start


def test_a_batch_that_is_another_studys_but_for_a_row_is_refused(study):
    (_, first), (_, second) = study("age,dose"), study("age")
    first(500, 600)
    for last in (599, 601):
        with pytest.raises(BaygoError, match="so little from the study default"):
            second(500, last)
    second(500, 600)
    second(600, 700)
    first(700, 800)


def test_batches_are_compared_though_the_studies_differ_by_many_rows(study):
    (_, first), (_, second) = study("age,dose"), study("age", rows=300)
    first(500, 600)
    with pytest.raises(BaygoError, match="so little"):
        second(501, 600)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_study_cannot_be_sent_all_but_one_of_anothers_rows(study, replaces):
    (_, send), _ = study("age,dose"), study("age", rows=600)
    with pytest.raises(BaygoError, match="so little"):
        send(0 if replaces else 500, 599, replaces)
    send(0 if replaces else 500, 600, replaces)


def test_single_rows_that_two_studies_would_let_through_at_other_times(study):
    (_, first), (_, second) = study("age"), study("age,dose")
    with pytest.raises(BaygoError, match="so little"):
        for row in range(500, 512):
            first(row, row + 1)
            second(row, row + 1)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_later_study_is_padded_beside_rows_that_were_sent(study, replaces):
    _, send = study("age,dose")
    send(0 if replaces else 500, 600, replaces)
    site = study("age", rows=601)[0].sites["site"]
    assert 8 <= site.left_out["padding"] <= 30 and site.padded_beside == "the study default"


def test_old_batches_are_remembered_as_one(study):
    _, send = study("age")
    for first in range(500, 900, 10):
        send(first, first + 10)
    assert study("age,dose", rows=901)[0].sites["site"].left_out["padding"]
