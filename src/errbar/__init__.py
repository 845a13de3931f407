"""Bayesian neural networks with error bars you can check.

`__init__.pyi` lists the public names. Each is imported on first access, so `import errbar` loads no
numerical library.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
