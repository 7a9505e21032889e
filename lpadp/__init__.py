"""Policies, measured costs and bounds for Markov decision problems too large to enumerate."""

import lazy_loader

# Their hooks must be in place before the program forks, or reads a model's data.
from lpadp.runtime import forking, input_files  # noqa: F401

# The public names are in __init__.pyi. Each loads on first use, so `lpadp --help` starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
