"""The contract between models and methods.

A `Model` states a problem once, and declares what it can do. A method reads it, and returns a
`Solution`, which holds a `Policy` and a `ValueFunction`. `Hooks` lists all that a model may offer
beyond that. Inside kernels the three are records: `Dynamics`, `Rule` and `Values`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
