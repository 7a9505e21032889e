"""Network revenue management: which requests to accept for seats on connecting legs."""

from lpadp.models.revenue.files import from_instance, read_network
from lpadp.models.revenue.network import NetworkRevenue

__all__ = ["NetworkRevenue", "from_instance", "read_network"]
