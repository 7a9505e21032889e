import math

import numpy as np
import pytest
from reference import service_actions, service_arrays, service_outcomes

import lpadp


def test_a_comparison_is_a_frame_with_the_best_first():
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), costs=[[1.0, 3.0]], discount=0.5)
    policies = {"NA": lambda states: 0 * states[:, 0] + 1, "007": lambda states: 0 * states[:, 0]}
    frame = lpadp.compare(model, policies, exact=True).to_frame()
    assert frame["mean"].round(6).to_dict() == {"007": 2.0, "NA": 6.0}
    assert list(frame.index) == ["007", "NA"]
    assert round(frame.loc["NA", "gap"], 6) == 4.0 and math.isnan(frame.loc["007", "gap"])


def test_a_users_model_has_its_own_names_and_an_exact_comparison():
    model = lpadp.MDP(service_actions, service_outcomes, 0, discount=0.9, coordinate_names=["jobs"])
    solution = lpadp.solve(model, "alp")
    assert solution.to_frame({"jobs": [3]})["jobs"].tolist() == [3]
    chances, costs = service_arrays()
    slow = np.linalg.solve(np.eye(len(costs)) - 0.9 * chances[:, 0], costs[:, 0])[0]
    found = lpadp.compare(model, {"slow": lambda states: 0 * states[:, 0]}, exact=True)["slow"]
    assert (found.mean, found.half_width) == (pytest.approx(slow), 0)
    with pytest.raises(lpadp.InputError, match="1 different names"):
        lpadp.MDP(service_actions, service_outcomes, 0, discount=0.9, coordinate_names=["a", "b"])
