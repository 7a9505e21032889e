from .hints import Hints as Hints
from .hints import Tunable as Tunable
from .hints import interactions as interactions
from .hints import ladder as ladder
from .hints import quadratic as quadratic
