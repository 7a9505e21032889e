"""Problem families. Each uses only the public model protocol."""

from lpadp.models.controlled_queue import ControlledQueue
from lpadp.models.lost_sales import LostSales
from lpadp.models.queueing import Queue, QueueingNetwork
from lpadp.models.revenue import NetworkRevenue
from lpadp.models.sysadmin import SysAdmin

__all__ = ["ControlledQueue", "LostSales", "NetworkRevenue", "Queue", "QueueingNetwork", "SysAdmin"]
