from .description import Description as Description
from .export import ChangedSolution as ChangedSolution
from .export import Export as Export
from .export import check_size as check_size
from .highs import LinearProgram as LinearProgram
from .highs import Outcome as Outcome
