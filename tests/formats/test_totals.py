"""What a spreadsheet adds to a list of states is never taken for a state."""

import itertools

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.formats.states import check_frame, read_states

MODEL = lpadp.MDP(
    lambda s: [0], lambda s, a: [(1.0, s, 0)], (0, 0), horizon=3, coordinate_names=["a", "b"]
)
STATES = [[3, 1], [0, 4], [6, 4]]
ROWS = "day,a,b\nMon,3,1\nTue,0,4\nWed,6,4\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("totals") / "states.csv"

    def states_in(text, model=MODEL):
        path.write_text(text, encoding="utf-8")
        return read_states(path, model)[0].tolist()

    return states_in


@pytest.mark.parametrize(
    "text",
    [
        ROWS + "Total,9,9",
        ROWS + ",,\nTOTAL:,9,9\n",
        ROWS + "Sum of all days,9,9",
        ROWS + "Total,,9",
        ROWS + "Overall,9,9",
        ROWS.replace(",", ";") + "Gesamtergebnis;9;9",
        ROWS.replace("Mon", "Totals,9,9\nMon"),
        ROWS.replace("Wed", "North Total,3,5\nWed") + "South Total,6,4\nGrand Total,9,9",
        "a,b\n3,1\n0,4\n6,4\nTotal,9",
        "a,b,t,\n3,1,0,\n0,4,2,\n6,4,2,\n9,9,4,total",
        'state,jobs\n"(3, 1)",4\n"(0, 4)",4\n"(6, 4)",10\nTotal,18',
    ],
)
def test_a_labelled_total_is_passed_over(read, text):
    assert read(text) == STATES


@pytest.mark.parametrize(
    ("foot", "line"),
    [
        (",9,9", 5),
        ("Week 1,9,9", 5),
        (",9,9\n,3,3", 5),
        (",9,9\nThu,1,2\nFri,2,5\n,3,7", 5),
        ("Total,8,9", 5),
        ("Average,3,3", 5),
        (",3,3", 5),
        ("Total,9,9\nMax,6,4", 6),
        ("\nWeek,3,3", 6),
    ],
)
def test_any_other_summary_is_refused_by_its_line(read, foot, line):
    with pytest.raises(lpadp.InputError, match=rf"line {line}: this row is .*delete it"):
        read(ROWS + foot)


@pytest.mark.parametrize(
    "rows",
    [
        [("", *state) for state in itertools.product(range(2), repeat=2)],
        [("", level, 0) for level in range(4)],
        [("low", 1, 1), ("average", 2, 2), ("high", 3, 3)],
        [("quiet", 0, 0), ("total outage", 0, 0), ("Max", 1, 7), ("all", 5, 2)],
    ],
)
def test_states_that_only_look_like_summaries_are_kept(read, rows):
    text = "note,a,b\n" + "\n".join(",".join(map(str, row)) for row in rows)
    assert read(text) == [list(row[1:]) for row in rows]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 99)), min_size=2, max_size=6),
    st.sampled_from(["Total", "Sum", "Subtotal", ""]),
)
def test_a_total_is_never_among_the_states(read, states, label):
    rows = [("day", *state) for state in states] + [(label, *np.sum(states, axis=0))]
    text = "note,a,b\n" + "\n".join(",".join(map(str, row)) for row in rows)
    if label:
        assert read(text) == list(map(list, states))
    else:
        with pytest.raises(lpadp.InputError, match="total of those above"):
            read(text)


def test_a_table_may_have_a_state_of_that_name(read):
    def table(*names):
        return lpadp.TabularMDP([np.eye(2)], [[0], [0]], discount=0.5, state_names=names)

    assert read("state\npartial\ntotal", table("partial", "total")) == [[0], [1]]
    assert read("state,count\nup,4\ndown,1\nTotal,5", table("up", "down")) == [[0], [1]]


def test_a_frames_total_is_refused():
    frame = pandas.DataFrame(STATES, columns=["a", "b"])
    check_frame(frame.assign(day=["Mon", "Tue", "Wed"]), "ab")
    frame.loc["Total"] = frame.sum()
    for each in frame, frame.reset_index():
        with pytest.raises(lpadp.InputError, match="row 3: this row is a total"):
            check_frame(each, "ab")
