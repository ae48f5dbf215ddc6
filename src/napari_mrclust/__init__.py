"""Fast, lazy clustering of multispectral MR volumes, in napari and in scripts.

``__init__.pyi`` lists the public names. Each is imported on first access.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
