"""Models in which at most one event happens in a step, and moves the state by a fixed vector."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.mdp.records import NONE, Dynamics, Rule, Values
from lpadp.runtime.arrays import BoolArray, FloatArray, IndexArray, IntArray, as_floats, as_integers
from lpadp.runtime.compiled import Fixed, Record, fixed, index, record, signed
from lpadp.runtime.errors import ModelError
from lpadp.runtime.intrinsics import assume, select

_GUIDE_CELLS = 2048


@dataclass(frozen=True)
class Event:
    """With this probability, add `change[c]` to each coordinate c, unless that leaves the box."""

    probability: float
    """In one step. For continuous time, divide each rate by the largest total of rates."""
    change: Mapping[int, int]
    """By coordinate: {0: -1, 1: +1} moves one unit from coordinate 0 to coordinate 1."""


@dataclass(frozen=True)
class Option:
    """One choice in one part of a decision."""

    label: int
    """The action's entry for this part. No two options of a part have the same."""
    events: Sequence[Event] = ()
    """What can happen only in a step in which the option is taken."""
    cost: float = 0.0
    """Paid in each such step."""
    needs: int | None = None
    """A coordinate that must be positive for the option to be available."""
    last_resort: bool = False
    """Available only when none of the part's earlier options is."""


@record(Dynamics)
class EventTable(NamedTuple):
    """The `Dynamics` of an `EventModel`, which a compiled `Rule` is given.

    Options are numbered through the parts, and events through them and then the background.
    """

    lower: IntArray
    upper: IntArray
    unit_costs: FloatArray
    option_start: IndexArray
    labels: IntArray
    costs: FloatArray
    needed: IndexArray
    """The coordinate that must be at least `least` for each option to be available."""
    least: IntArray
    rivals_start: IndexArray
    """An option is available only if none from here up to it is."""
    event_start: IndexArray
    probabilities: FloatArray
    width: Fixed
    coordinates: IndexArray
    deltas: IntArray
    cost_changes: FloatArray
    priced: BoolArray
    any_priced: bool
    slot_ends: FloatArray
    """Each part, each background event and then the lack of one owns a fixed slot of [0, 1).
    So two policies that share random numbers see the same arrivals, and a draw needs the
    decision of one part only."""
    event_ends: FloatArray
    events: IndexArray
    """For each option, and then each slot after the parts: where its events end within the slot,
    and which they are. The rows are padded with the table's last event, which changes nothing."""
    can_block: bool
    """Whether an event of an available option can ever leave the box."""
    guide: IndexArray
    """A guide table: the first slot that overlaps each of equal cells of [0, 1)."""

    def parts(self) -> int:
        return len(self.option_start) - 1

    def is_light(self) -> bool:
        return True

    def state_cost(self, state: IntArray) -> float:
        total = 0.0
        for coordinate in range(len(state)):
            total += self.unit_costs[coordinate] * state[coordinate]
        return total

    def background(self) -> tuple[int, int]:
        return self.outcomes(len(self.labels))

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        return signed(self.option_start[part]), signed(self.option_start[part + 1])

    def available(self, state: IntArray, option: int) -> bool:
        free = state[self.needed[option]] >= self.least[option]
        for rival in range(self.rivals_start[option], option):
            free &= state[self.needed[rival]] < self.least[rival]
        return bool(free)

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return int(self.labels[option])

    def option_cost(self, option: int) -> float:
        return float(self.costs[option])

    def outcomes(self, option: int) -> tuple[int, int]:
        return signed(self.event_start[option]), signed(self.event_start[option + 1])

    def changes(self) -> int:
        """The number of changes in an event, which the compiler learns here."""
        width = len(self.width)
        assume(self.coordinates.shape[1] == width)
        assume(self.deltas.shape[1] == width)
        return width

    def fits(self, state: IntArray, event: int) -> bool:
        """Whether the event keeps the state inside the box."""
        inside = True
        for entry in range(self.changes()):
            coordinate = self.coordinates[event, entry]
            level = state[coordinate] + self.deltas[event, entry]
            inside &= (level >= self.lower[coordinate]) & (level <= self.upper[coordinate])
        return inside

    def chance(self, state: IntArray, outcome: int) -> float:
        return (
            float(self.probabilities[outcome])
            if not self.can_block or self.fits(state, outcome)
            else 0.0
        )

    def move(self, state: IntArray, outcome: int) -> float:
        event = index(outcome)
        for entry in range(self.changes()):
            state[self.coordinates[event, entry]] += self.deltas[event, entry]
        return float(self.cost_changes[event])

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        self.changes()
        return values.shift(state, t, self.coordinates[outcome], self.deltas[outcome])

    def anchor(self, values: Values, state: IntArray, t: int) -> float:
        return 0.0

    def follow(self, values: Values, state: IntArray, outcome: int) -> None:
        for entry in range(self.changes()):
            coordinate = signed(self.coordinates[outcome, entry])
            values.place(coordinate, state[coordinate])

    def draw(
        self: Record, rule: Rule, state: IntArray, t: int, memory: IntArray, uniform: float
    ) -> tuple[float, int]:
        slot = self.guide[index(uniform * _GUIDE_CELLS)]
        while uniform >= self.slot_ends[slot]:
            slot = index(slot + 1)
        parts, nothing = self.parts(), len(self.deltas) - 1
        row = len(self.labels) + slot - parts
        if rule.is_light() or slot < parts:
            option = rule.choose(self, state, t, memory, select(slot < parts, slot, 0))
            row = select(slot < parts, option, row)
        cost = 0.0
        if self.any_priced:
            for part in range(parts):
                if self.priced[part]:
                    option = row if part == slot else rule.choose(self, state, t, memory, part)
                    cost += self.costs[option]
        passed = signed(uniform >= self.event_ends[index(row), 0])
        for entry in range(1, self.event_ends.shape[1]):
            passed += uniform >= self.event_ends[index(row), entry]
        event = signed(self.events[index(row), index(passed)])
        if self.can_block:
            event = select(self.fits(state, event), event, nothing)
        return cost, event if rule.is_light() or event != nothing else NONE


def _offsets(groups: Sequence[Sequence[object]]) -> IndexArray:
    return np.cumsum([0, *map(len, groups)], dtype=np.uint32)


def _moves(events: Sequence[Event]) -> tuple[IndexArray, IntArray]:
    """Each event's coordinates and deltas, padded with zeros to one width."""
    changes = [[item for item in event.change.items() if item[1]] for event in events]
    padded = np.zeros((len(events), max([2, *map(len, changes)]), 2), np.int64)
    for row, change in zip(padded, changes, strict=True):
        row[: len(change)] = np.reshape(change, (-1, 2))
    return padded[:, :, 0].astype(np.uint32), padded[:, :, 1].copy()


def _slots(
    owners: Sequence[Sequence[Sequence[Event]]],
) -> tuple[FloatArray, FloatArray, IndexArray]:
    """The table's `slot_ends`, `event_ends` and `events`, from each slot's lists of events."""
    lists = [events for alternatives in owners for events in alternatives]
    starts, width = _offsets(lists), max(1, *map(len, lists))
    event_ends = np.full((len(lists), width), np.inf)
    numbers = np.full((len(lists), width + 1), starts[-1], np.uint32)
    slot_ends, row = [0.0], 0
    for alternatives in owners:
        slot_start = slot_end = slot_ends[-1]
        for events in alternatives:
            ends = slot_start + np.cumsum([event.probability for event in events])
            event_ends[row, : len(ends)] = ends
            numbers[row, : len(ends)] = range(starts[row], starts[row + 1])
            slot_end, row = ends.max(initial=slot_end), row + 1
        slot_ends.append(slot_end)
    if slot_ends[-1] > 1 + 1e-9:
        raise ModelError(f"the events of one step have a total probability of {slot_ends[-1]:.6g}")
    return np.array([*slot_ends[1:-1], np.inf]), event_ends, numbers


def _can_block(box: Box, options: Sequence[Option]) -> bool:
    return any(
        box.upper[coordinate] < UNBOUNDED
        if delta > 0
        else delta < 0 and (coordinate != option.needs or 1 + delta < box.lower[coordinate])
        for option in options
        for event in option.events
        for coordinate, delta in event.change.items()
    )


def _checked_box(box: Box) -> Box:
    lower, upper = as_integers(box.lower, "box"), as_integers(box.upper, "box")
    if lower.ndim != 1 or not len(lower) or upper.shape != lower.shape or (lower > upper).any():
        raise ModelError("box needs a least and a largest level for each coordinate, in order")
    return Box(lower, upper)


def _check(box: Box, parts: Sequence[Sequence[Option]], events: Sequence[Event]) -> None:
    coordinates = range(len(box.lower))
    for event in events:
        if not 0 <= event.probability <= 1 or any(c not in coordinates for c in event.change):
            raise ModelError(f"{event} needs a probability, and coordinates in {coordinates}")
        if any(delta % 1 for delta in event.change.values()):
            raise ModelError(f"{event} must change the state by integers")
    if not parts:
        raise ModelError("a decision needs at least one part")
    for number, part in enumerate(parts):
        if all(option.needs is not None for option in part):
            raise ModelError(
                f"part {number} needs an option for states where no other is available"
            )
        if len({option.label for option in part}) < len(part):
            raise ModelError(f"part {number} has two options with the same label")
        if any(option.needs is not None and option.needs not in coordinates for option in part):
            raise ModelError(f"an option of part {number} needs a coordinate outside {coordinates}")
        if any(option.last_resort for option in part[:-1]):
            raise ModelError(f"only the last option of part {number} can be a last resort")


class EventModel(Model):
    """A model in which at most one event happens in a step, and a decision has independent parts.

    box: the states. An upper end of `UNBOUNDED` is open. The start is `box.lower`.
    parts: for each part of the decision, its options. An action (parts,) has a label from each.
    background: the events that can happen whatever is decided.
    unit_costs: one number, or one for each coordinate. A step costs unit_costs · state plus the
        chosen options' costs, before its event.
    criterion: such as `Criterion.of(discount=0.99)` or `Criterion("average")`.

    The probabilities of the background and of each part's busiest option may add up to 1 at most.
    With the rest, nothing happens.
    """

    box: Box
    table: EventTable
    """Its dynamics."""

    def __init__(
        self,
        box: Box,
        parts: Sequence[Sequence[Option]],
        background: Sequence[Event],
        unit_costs: ArrayLike,
        criterion: Criterion,
    ) -> None:
        box, options = _checked_box(box), [option for part in parts for option in part]
        event_lists = [*(option.events for option in options), background]
        events = [event for events in event_lists for event in events]
        _check(box, parts, events)
        if not isinstance(criterion, Criterion):
            raise ModelError(f"criterion is one such as Criterion('average'), not {criterion!r}")
        if np.size(unit_costs) not in (1, len(box.lower)):
            raise ModelError(f"unit_costs must be one number, or {len(box.lower)}")
        self.box, self.start, self.criterion = box, box.lower.copy(), criterion
        self.parts, self.action_shape = len(parts), (len(parts),)

        costs_per_unit = as_floats(np.broadcast_to(unit_costs, box.lower.shape), "unit costs")
        coordinates, deltas = _moves([*events, Event(0.0, {})])
        owners = [[option.events for option in part] for part in parts]
        owners += [[(event,)] for event in background]
        owners.append([()])
        slot_ends, event_ends, event_numbers = _slots(owners)
        option_start = _offsets(parts)
        part_starts = np.repeat(option_start[:-1], np.diff(option_start))
        last_resort = [option.last_resort for option in options]
        priced = np.array([any(option.cost for option in part) for part in parts])
        cells = np.arange(_GUIDE_CELLS) / _GUIDE_CELLS
        self.table = EventTable(
            lower=box.lower,
            upper=box.upper,
            unit_costs=costs_per_unit,
            option_start=option_start,
            labels=as_integers([option.label for option in options], "the options' labels"),
            costs=as_floats([option.cost for option in options], "option costs"),
            needed=np.array([option.needs or 0 for option in options], np.uint32),
            least=np.array([box.lower[0] if o.needs is None else 1 for o in options], np.int64),
            rivals_start=np.where(last_resort, part_starts, range(len(options))).astype(np.uint32),
            event_start=_offsets(event_lists),
            probabilities=np.array([event.probability for event in events], np.float64),
            width=fixed(deltas.shape[1]),
            coordinates=coordinates,
            deltas=deltas,
            cost_changes=(costs_per_unit[coordinates] * deltas).sum(axis=1),
            priced=priced,
            any_priced=bool(priced.any()),
            slot_ends=slot_ends,
            event_ends=event_ends,
            events=event_numbers,
            can_block=_can_block(box, [*options, Option(0, background)]),
            guide=np.searchsorted(slot_ends, cells, side="right").astype(np.uint32),
        )

    def dynamics(self) -> AbstractContextManager[Record]:
        return nullcontext(self.table)

    def within(self, box: Box) -> Self:
        """A copy in a smaller box. A subclass must bring all that it derives from the box along."""
        smaller = copy.copy(self)
        smaller.box = box
        smaller.table = self.table._replace(lower=box.lower, upper=box.upper, can_block=True)
        return smaller

    @property
    def free_axes(self) -> BoolArray:
        free: BoolArray = (self.table.unit_costs == 0) & (self.box.upper >= UNBOUNDED)
        return free

    def as_events(self) -> Self:
        return self

    def same_dynamics(self, other: Model) -> bool:
        if (events := other.as_events()) is None:
            return False
        pairs = zip(self.table, events.table, strict=True)
        return all(np.array_equal(np.asarray(ours), np.asarray(theirs)) for ours, theirs in pairs)
