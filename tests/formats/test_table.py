"""CSV models: the clean file, the same file as people save it, and broken ones."""

import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.formats.assembly import OwnActionsMDP

CLEAN = """\
state,action,next_state,probability,cost
new,run,worn café,0.25,12
new,run,new,0.75,0
broken,replace,new,1,2400
worn café,run,worn café,0.5,-40.5
worn café,run,broken,0.5,1250.5
worn café,replace,new,1,300
"""
COSTS = [[3, np.inf], [605, 300], [np.inf, 2400]]
P = [[0.75, 0.25, 0], [0, 0, 0], [0, 0.5, 0.5], [1, 0, 0], [0, 0, 0], [1, 0, 0]]
LINES = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def load(folder, text, **keywords):
    path = folder / "machine.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return lpadp.load(path, **(keywords or {"discount": 0.9}))


def edited(edit):
    return "\n".join(edit(line) for line in LINES)


SAVED_FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": edited(lambda line: '"' + line.replace(",", '","') + '"'),
    "quoted decimal commas": edited(
        lambda line: '"' + line.replace(",", '","').replace(".", ",") + '"'
    ),
    "header case": CLEAN.replace(LINES[0], "State,ACTION,Next State,Probability,Cost"),
    "column order": edited(lambda line: ",".join(reversed(line.split(",")))),
    "index and notes": edited(lambda line: f",{line},note"),
    "trailing separator": CLEAN.replace("\n", ",\n").replace("cost,", "cost"),
    "title": 'sep=,\n"Machine 7, state and action\n,,,,\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "percentages and fractions": CLEAN.replace("0.25", "25%").replace("0.75", "3/4"),
    "thousands": CLEAN.replace("2400", '"2,400"').replace("1250.5", '"1,250.50"'),
    "european thousands": EUROPEAN.replace("2400", "2.400").replace("1250,5", "1\xa0250,5"),
    "accounting": CLEAN.replace("-40.5", "($40.50)").replace("2400", '"$2,400"'),
    "excel accounting": CLEAN.replace("-40.5", " $(40.50)").replace("75,0", "75, $-   "),
    "wrapped heading": CLEAN.replace("next_state", '"Next\nstate"'),
    "typeset minus": CLEAN.replace("-40", "−40"),
    "decomposed accent": CLEAN.replace("é,replace", "e\u0301,replace"),
}


@pytest.mark.parametrize("text", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_every_saved_form_gives_the_same_model(tmp_path, text):
    model = load(tmp_path, text)
    assert model.state_names == ("new", "worn café", "broken")
    assert model.action_names == ("run", "replace")
    assert (model.name, model.sense, model.start.item()) == ("machine", "min", 0)
    np.testing.assert_allclose(model.costs, COSTS)
    np.testing.assert_allclose(model.transition_matrix.toarray(), P)


def test_rewards_stay_rewards(tmp_path):
    model = load(tmp_path, CLEAN.replace("cost", "reward"), horizon=3)
    assert (model.sense, model.horizon) == ("max", 3)
    np.testing.assert_allclose(model.costs, [[-3, np.inf], [-605, -300], [np.inf, -2400]])


@pytest.mark.parametrize(
    ("rows", "cost"),
    [
        ("a,go,a,1,1.234", 1.234),
        ("a;go;a;1,0;1,234", 1.234),
        ("a;go;a;1.0;1.234", 1.234),
        ("a;go;a;1,0;1.234", 1234),
        ("a;go;a;1;1.234.567", 1234567),
        ("a;go;a;1;1,234E-2", 0.01234),
        ("a\tgo\ta\t1\t1.234\na\tbuy\ta\t1\t1.000.000", 1234),
    ],
)
def test_the_rest_of_the_file_settles_a_lone_mark(tmp_path, rows, cost):
    model = load(tmp_path, LINES[0].replace(",", rows[1]) + "\n" + rows)
    assert model.costs[0, 0] == pytest.approx(cost)


BROKEN = [
    (CLEAN.replace("0.75", "0.65"), "line 2: state 'new', action 'run': .* sum to 0.9, not 1"),
    (CLEAN.replace("0.75", "0.74"), "rounded when saved"),
    (CLEAN.replace("run,new", "Run,new"), "'run' and 'Run' are different names"),
    (CLEAN.replace("0.75", "-0.75"), "line 3: .* probability is -0.75"),
    (CLEAN.replace("0.75", "75"), "line 3: .* not between 0 and 1"),
    ("Title\n\n" + CLEAN.replace("300", "#DIV/0!"), "line 9: state 'worn café', action 'replace'"),
    (CLEAN.replace("300", "nan"), "the cost is 'nan', not a number"),
    (CLEAN.replace("300", "-inf"), "the cost is -inf"),
    (CLEAN.replace("300", ""), "line 7: .* the cost is empty"),
    (CLEAN.replace("300", '"1,23,4"'), "not a number"),
    (CLEAN + "\n" + LINES[2], "line 9: .* next state 'new' is repeated from line 3"),
    (CLEAN.replace(LINES[3], ""), "line 6: .* 'broken' has no rows .* leads back to it"),
    (CLEAN.replace("run,broken", "run,Broken"), "'Broken' and 'broken' are different"),
    (CLEAN.replace("new,run,new", ",run,new"), "line 3: .* the state is empty"),
    (CLEAN.replace("-40.5", "-40,5"), "line 5: the header has 5 cells, but this row has 6"),
    (edited(lambda line: line + ",").replace("-40.5", "-40,5"), "line 5: .* this row has 7"),
    (CLEAN.replace(",300", ""), "line 7: .* this row has 4"),
    (CLEAN.replace("broken,replace", '"broken,replace'), "line 4: a quotation mark"),
    (CLEAN.replace("probability", "p"), "no column named 'probability'"),
    (CLEAN.replace("cost", "cost,reward"), "more than one column named 'cost' or 'reward'"),
    ("\n".join(LINES[1:]), "is a header with the columns"),
    ("\n", "the file is empty"),
    ("\n".join([LINES[6], *LINES[:6]]), "line 1 looks like a row .* above the header in line 2"),
    (LINES[0], "no rows below the header"),
    (LINES[0] + '\na,go,a,1,"1,234"', "line 2: .* could be 1.234 or 1234"),
    (LINES[0].replace(",", ";") + "\na;go;a;1;1.234", "could be 1.234 or 1234"),
    (CLEAN.replace("0.25", '"0,25"').replace("2400", '"2,400"'), "line 4: .* 2.400 or 2400"),
    (CLEAN.replace("300", "-"), "the cost is '-', not a number"),
    (CLEAN.replace("cost", 'cost,"note'), "is a header with the columns"),
    (CLEAN.encode("cp1252"), "save the file as UTF-8"),
    (CLEAN.encode("utf-16"), "save the file as UTF-8"),
]


@pytest.mark.parametrize(("text", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(lpadp.InputError, match=f"machine.csv: .*{message}"):
        load(tmp_path, text)


def test_a_table_needs_a_criterion(tmp_path):
    with pytest.raises(lpadp.InputError, match="no criterion"):
        load(tmp_path, CLEAN, discount=None)


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr("lpadp.formats.instances.MAX_TABLE_BYTES", 10)
    with pytest.raises(lpadp.TooLargeError, match="at most"):
        load(tmp_path, b"\xff" * 11)


def test_states_with_action_names_of_their_own_get_a_narrow_table(tmp_path):
    count = 3000
    rows = [
        f"s{s},{way} from s{s},s{(s + step) % count},1,{s + step}"
        for s in range(count)
        for way, step in (("on", 1), ("stay", 0))
    ]
    model = load(tmp_path, "\n".join([LINES[0], *rows]))
    assert isinstance(model, OwnActionsMDP)
    np.testing.assert_array_equal(model.costs, np.add.outer(np.arange(count), [1, 0]))
    assert model.labels[model.action_labels[2500, 1]] == "stay from s2500"
    rows[4321] = rows[4321].replace(",1,", ",0.5,")
    with pytest.raises(lpadp.ModelError, match="line 4323: state 's2160', action 'stay from"):
        load(tmp_path, "\n".join([LINES[0], *rows]))


NAMES = st.text('ab07 ,;"\n=+-.é#', min_size=1, max_size=4).filter(lambda n: n == n.strip())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    states=st.lists(NAMES | st.just("NA"), min_size=1, max_size=5, unique=True),
    actions=st.lists(NAMES, min_size=1, max_size=3, unique=True),
    separator=st.sampled_from(",;\t"),
    seed=st.integers(0, 99),
)
def test_a_random_table_is_read_as_written(tmp_path_factory, states, actions, separator, seed):
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet(np.ones(len(states)), (len(states), len(actions)))
    costs = rng.normal(0, 1000, chances.shape)
    cells = rng.permutation(list(np.ndindex(chances.shape)))
    path = tmp_path_factory.mktemp("table") / "model.csv"
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(LINES[0].split(","))
        for s, a, n in cells:
            writer.writerow([states[s], actions[a], states[n], chances[s, a, n], costs[s, a, n]])

    model = lpadp.load(path, criterion="average")
    rows, columns = (list(dict.fromkeys(c.ravel())) for c in (cells[:, ::2], cells[:, 1]))
    assert model.state_names == tuple(states[s] for s in rows)
    assert model.action_names == tuple(actions[a] for a in columns)
    np.testing.assert_allclose(model.costs, (chances * costs).sum(axis=2)[np.ix_(rows, columns)])
    read = model.transition_matrix.toarray().reshape(chances.shape)
    np.testing.assert_allclose(read, chances[np.ix_(rows, columns, rows)])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.sampled_from(b',;"\n\r\0.9e-%/ \xff'))))
def test_a_mangled_file_is_a_model_or_an_input_error(tmp_path_factory, edits):
    data = bytearray(CLEAN.encode())
    for place, byte in edits[:3]:
        data[place] = byte
    try:
        model = load(tmp_path_factory.getbasetemp(), bytes(data))
    except lpadp.InputError as error:
        assert "machine.csv: " in str(error)
    else:
        sums = model.transition_matrix.sum(axis=1)
        np.testing.assert_allclose(sums, np.isfinite(model.costs).ravel())
