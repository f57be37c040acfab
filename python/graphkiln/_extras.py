"""Libraries that only some of the package needs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports a module that this extra brings."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}; this needs: pip install 'graphkiln[{extra}]'") from error
