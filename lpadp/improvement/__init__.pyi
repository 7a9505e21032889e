from .bases import interactions as interactions
from .bases import ladder as ladder
from .bases import quadratic as quadratic
from .hints import Hints as Hints
from .hints import Tunable as Tunable
