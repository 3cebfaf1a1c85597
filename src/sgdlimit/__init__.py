"""Check that one-pass SGD on a teacher-student two-layer network follows its ODE.

The names in `__init__.pyi` are the whole public API. Each is imported at its first use.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
