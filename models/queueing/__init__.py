"""Multiclass queueing networks, where each server chooses which of its queues to serve."""

from lpadp.models.queueing.network import QueueingNetwork, from_instance
from lpadp.models.queueing.topology import Queue

__all__ = ["Queue", "QueueingNetwork", "from_instance"]
