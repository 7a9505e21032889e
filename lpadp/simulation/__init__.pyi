from .choosing import Difference as Difference
from .choosing import PairedRuns as PairedRuns
from .estimate import Estimate as Estimate
from .estimate import half_width as half_width
