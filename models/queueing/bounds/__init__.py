"""Proved lower bounds on the average cost. docs/queueing-bounds.md has the arguments."""

from lpadp.models.queueing.bounds.flows import Flows
from lpadp.models.queueing.bounds.prove import prove, quadratic_alone

__all__ = ["Flows", "prove", "quadratic_alone"]
