"""The two forms of a revenue instance."""

import numpy as np
import pytest

import lpadp

DATA = """\
# periods
2

# legs
2
1 0 3
0 2 4

# itineraries
3
1 0 0 10.0
1 2 0 25.5
0 2 1 40.0

0\t[ 1 0 0 ]\t0.5\t[ 1 2 0 ]\t0.25\t[ 0 2 1 ]\t0.0\t
1\t[ 0 2 1 ]\t0.5\t[ 1 0 0 ]\t0.125\t[ 1 2 0 ]\t1.0E-2\t
"""
WRITTEN_OUT = """\
model = "network-revenue"
periods = 3
seats = { in = 3, out = 4 }
itineraries = [
    { legs = "out", fare = 10, requests = 0.6 },
    { legs = ["in", "out"], fare = 25, requests = [0.3, 0.9] },
]
"""


def load(folder, toml='model = "network-revenue"\ndata = "hub.txt"', data=DATA):
    (folder / "hub.txt").write_text(data, encoding="utf-8")
    (folder / "hub.toml").write_text(toml)
    return lpadp.load(folder / "hub.toml")


@pytest.mark.parametrize(
    "data",
    [
        DATA,
        "\ufeff" + DATA.replace("\n", "\r\n"),
        DATA.replace("[ ", "[").replace(" 3\n", " 3 # a\n"),
    ],
)
def test_a_data_file_is_read_in_file_order(tmp_path, data):
    model = load(tmp_path, data=data)
    assert model.start.tolist() == [3, 4]
    assert model.incidence.tolist() == [[1, 1, 0], [0, 1, 1]]
    assert model.fares.tolist() == [10, 25.5, 40]
    assert model.probabilities.tolist() == [[0.5, 0.25, 0], [0.125, 0.01, 0.5]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1 0 3", "1 0 3.5", "line 6: a capacity must be whole"),
        ("0 2 4", "1 0 4", "line 7: the leg .* is listed twice"),
        ("0 2 4", "1 2 4", "line 7: .* must join a spoke and the hub"),
        ("legs\n2", "legs\n3", "line 10: expected a leg"),
        ("25.5", "25,5", "line 12: a fare must be a number"),
        ("1 2 0 25.5", "1 3 0 25.5", r"line 12: .* needs the leg \[ 0 3 \]"),
        ("0.25", "0.75", "line 15: the probabilities sum to 1.25"),
        ("0.25", "nan", "line 15: a probability must be"),
        ("\t[ 0 2 1 ]\t0.0", "", "line 15: .* 12 numbers after its index, not 8"),
        ("1\t[ 0 2 1 ]", "1\t[ 0 2 0 ]", r"line 16: the itinerary \[ 0 2 1 \] has no"),
        ("1\t[ 0 2 1 ]", "2\t[ 0 2 1 ]", "line 16: expected period 1"),
        ("periods\n2", "periods\n3", "line 16: the file ends"),
        ("periods\n2", "periods\n1", "line 16: this comes after the last period"),
        ("periods\n2", "periods\n999999999", "line 13: .* over the limit"),
    ],
)
def test_a_fault_names_the_file_and_the_line(tmp_path, old, new, message):
    with pytest.raises(lpadp.InputError, match=f"hub.txt, {message}"):
        load(tmp_path, data=DATA.replace(old, new))


def test_requests_are_spread_over_equal_phases(tmp_path):
    model = load(tmp_path, WRITTEN_OUT)
    assert model.incidence.tolist() == [[0, 1], [1, 1]]
    assert model.probabilities == pytest.approx(np.array([[0.2, 0.2], [0.2, 0.4], [0.2, 0.6]]))


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('model = "network-revenue"\ndata = "gone.txt"', "gone.txt: No such file"),
        ('model = "network-revenue"\ndate = "hub.txt"', "did you mean 'data'"),
        (WRITTEN_OUT.replace('"in"', '"inn"'), "itinerary 2: unknown leg 'inn'"),
        (WRITTEN_OUT.replace('"in"', '"out"'), "itinerary 2: .* twice"),
        (WRITTEN_OUT.replace("0.6", "2"), "use more, shorter periods"),
    ],
)
def test_bad_instances_are_explained(tmp_path, toml, message):
    with pytest.raises(lpadp.InputError, match=message):
        load(tmp_path, toml)
