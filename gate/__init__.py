"""A CI gate for GPU kernels. This module is the API that suites use."""

import lazy_loader

# The pytest plugin imports this package in every pytest run, so each name in __init__.pyi loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
