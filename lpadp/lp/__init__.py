"""Linear programs, solved by HiGHS and exported to Pyomo. No other package talks to HiGHS."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
