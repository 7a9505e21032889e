"""A model file whose value is known: it pays `cost` in every step, and so cost / (1 − discount)."""

STEADY = """import lpadp

def model(cost=1, scale=1):
    def outcomes(state, action):
        return [(1.0, (1 - state[0],), scale * cost + action)]

    return lpadp.MDP(lambda state: [0, 1], outcomes, (0,), discount=0.5)
"""


def means(sweep):
    return [point.policy_value and point.policy_value.mean for point in sweep]
