"""Models with awkward names, and a reader of pages."""

from html.parser import HTMLParser

import numpy as np

import lpadp

NAMES = [
    "<script>document.title='run'</script>",
    r"$\nosuch{x$",
    "=A1",
    "_hidden",
    "待ち行列",
    '"><img src=x onerror=alert(1)>',
    "long" * 100,
]


def machine(names=("new", "worn", "old", "broken"), actions=("run", "repair"), **criterion):
    """It wears by one step with probability 0.3, and a repair makes it new."""
    count = len(names)
    P = np.zeros((count, 2, count))
    for state in range(count):
        P[state, 0, state] += 0.7
        P[state, 0, min(state + 1, count - 1)] += 0.3
    P[:, 1, 0] = 1
    costs = np.column_stack([np.arange(count) ** 2, np.full(count, 7.0)])
    criterion = criterion or {"discount": 0.9}
    return lpadp.TabularMDP(
        P, costs, state_names=names, action_names=actions, name=names[0], **criterion
    )


def criss_cross(names=("q1", "q2", "q3"), servers=("A", "B"), capacity=6):
    first, second, third = names
    queues = [
        {"name": first, "server": servers[0], "arrival_rate": 0.6, "next": second},
        {"name": second, "server": servers[1]},
        {"name": third, "server": servers[0], "arrival_rate": 0.6},
    ]
    return lpadp.models.QueueingNetwork(
        [queue | {"service_rate": 2.0, "capacity": capacity} for queue in queues]
    )


class Page(HTMLParser):
    """Each section's text and number of plots, by title, and every tag."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.plots, self._title = [], {"": ""}, {}, ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "h2":
            self._title = None
        elif tag == "svg":
            self.plots[self._title] = self.plots.get(self._title, 0) + 1

    def handle_data(self, data):
        if self._title is None:
            self._title, self.text[data] = data, ""
        else:
            self.text[self._title] += f"{data} "
