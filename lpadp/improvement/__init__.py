"""Better policies from good ones: Bellman-error fits, rollout, lookahead and direct search."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
