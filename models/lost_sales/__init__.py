"""Inventory with a lead time, where unmet demand is lost."""

from lpadp.models.lost_sales.demand import Demand
from lpadp.models.lost_sales.inventory import LostSales, from_instance

__all__ = ["Demand", "LostSales", "from_instance"]
