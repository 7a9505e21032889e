"""Machines wear out, and one crew can overhaul one of them in each period. No hints are given."""

from itertools import product

import lpadp

BROKEN, NONE = 6, -1


def workshop(machines: int = 4) -> lpadp.MDP:
    """The state is each machine's wear. The action is the machine to overhaul, or NONE."""

    def actions(wear):
        return [NONE, *(machine for machine in range(machines) if wear[machine])]

    def outcomes(wear, chosen):
        cost, futures = 0.0, []
        for machine, level in enumerate(wear):
            output, wears = 2 + machine, 0.15 + 0.05 * (machine % 3)
            if machine == chosen:
                cost += 6 + output
                futures.append([(0.7, 0), (0.3, level)])
            else:
                cost += output * (3 if level == BROKEN else (level / BROKEN) ** 2)
                futures.append([(wears, min(level + 1, BROKEN)), (1 - wears, level)])
        for future in product(*futures):
            chance = 1.0
            for each, _ in future:
                chance *= each
            yield chance, tuple(level for _, level in future), cost

    return lpadp.MDP(actions, outcomes, start=(0,) * machines, discount=0.98, name="workshop")


if __name__ == "__main__":
    model = workshop()
    solution = lpadp.solve(model, exclude=["exact"])
    print(*solution.describe(), lpadp.evaluate(model, solution.policy), sep="\n")
