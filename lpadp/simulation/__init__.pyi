from .estimate import Estimate as Estimate
from .estimate import half_width as half_width
