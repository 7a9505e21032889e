from .schema import Fields as Fields
from .schema import Instance as Instance
from .schema import NonNegative as NonNegative
from .schema import Positive as Positive
from .schema import Probability as Probability
