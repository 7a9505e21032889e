from .network import plot_network as plot_network
from .results import plot_convergence as plot_convergence
from .results import plot_errors as plot_errors
from .results import plot_policies as plot_policies
from .slices import plot_regions as plot_regions
from .slices import plot_values as plot_values
from .sweeps import plot_sweep as plot_sweep
