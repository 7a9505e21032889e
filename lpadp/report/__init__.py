"""Results as text, JSON, plots and HTML."""

import importlib
from typing import TYPE_CHECKING

_HOME_OF = {
    "plot_convergence": "results",
    "plot_errors": "results",
    "plot_network": "network",
    "plot_policies": "results",
    "plot_regions": "regions",
    "plot_sweep": "sweeps",
    "plot_values": "values",
}

if TYPE_CHECKING:
    from lpadp.report.network import plot_network as plot_network
    from lpadp.report.regions import plot_regions as plot_regions
    from lpadp.report.results import plot_convergence as plot_convergence
    from lpadp.report.results import plot_errors as plot_errors
    from lpadp.report.results import plot_policies as plot_policies
    from lpadp.report.sweeps import plot_sweep as plot_sweep
    from lpadp.report.values import plot_values as plot_values
else:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'lpadp.report' has no attribute {name!r}")
        return getattr(importlib.import_module(f"lpadp.report.{_HOME_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
