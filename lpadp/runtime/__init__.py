"""What families and methods run on: compilation, arrays, errors, time limits and threads."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
