"""Four kinds of guest ask for rooms, and stay for random times. No hints are given."""

import lpadp

ROOMS_NEEDED, PRICES = (1, 1, 2, 4), (1.5, 4.0, 7.0, 30.0)
ARRIVAL_RATES = (0.45, 0.25, 0.12, 0.04)  # For each room of the hotel.
LEAVE_RATES = (0.5, 1.0, 0.6, 0.4)


def hotel(rooms: int = 30) -> lpadp.MDP:
    """The state is the guests of each kind. Bit k of the action opens the door to kind k."""
    clock = rooms * (sum(ARRIVAL_RATES) + max(LEAVE_RATES))

    def actions(guests):
        free = rooms - sum(count * size for count, size in zip(guests, ROOMS_NEEDED, strict=True))
        fitting = sum(1 << kind for kind, size in enumerate(ROOMS_NEEDED) if size <= free)
        return [doors for doors in range(16) if doors & fitting == doors]

    def outcomes(guests, doors):
        events = []
        for kind, count in enumerate(guests):
            before, after = guests[:kind], guests[kind + 1 :]
            if count:
                events.append((count * LEAVE_RATES[kind] / clock, (*before, count - 1, *after), 0))
            if doors >> kind & 1:
                chance = rooms * ARRIVAL_RATES[kind] / clock
                events.append((chance, (*before, count + 1, *after), PRICES[kind]))
        return [*events, (1 - sum(event[0] for event in events), guests, 0)]

    return lpadp.MDP(actions, outcomes, (0,) * 4, criterion="average", sense="max", name="hotel")


if __name__ == "__main__":
    model = hotel()
    solution = lpadp.solve(model, exclude=["exact"])
    print(*solution.describe(), lpadp.evaluate(model, solution.policy), sep="\n")
