import math

import numpy as np

import lpadp


def test_a_comparison_is_a_frame_with_the_best_first():
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), costs=[[1.0, 3.0]], discount=0.5)
    policies = {"NA": lambda states: 0 * states[:, 0] + 1, "007": lambda states: 0 * states[:, 0]}
    frame = lpadp.compare(model, policies, exact=True).to_frame()
    assert frame["mean"].round(6).to_dict() == {"007": 2.0, "NA": 6.0}
    assert list(frame.index) == ["007", "NA"]
    assert round(frame.loc["NA", "gap"], 6) == 4.0 and math.isnan(frame.loc["007", "gap"])
