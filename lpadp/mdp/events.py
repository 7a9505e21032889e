"""The public names for stating an event model."""

from lpadp.mdp.kinds.events import Event, EventModel, Option

__all__ = ["Event", "EventModel", "Option"]
