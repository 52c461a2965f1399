"""Find, test and rewrite the facts stored in a transformer's FFN layers.

Public names are imported on first use, so that `import ffnmem` loads neither torch nor pandas.
They are listed in `__init__.pyi`.
"""

import lazy_loader

from ffnmem.runs import source as _source  # noqa: F401  (notes the source as it is now, for the keys of runs)

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
