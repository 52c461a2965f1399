"""Which code is a library's, and so is known by its version, and which is the user's own."""

import os
import platform
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import cloudpickle

from ffnmem.runs.source import PACKAGE

PACKAGES = ("torch", "transformers", "transformer-lens", "tokenizers", "pandas", "numpy", "scipy")

_LIBRARIES = tuple(
    f"{folder}{os.sep}" for folder in (PACKAGE, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
)
# cloudpickle has one registry for the whole process.
_registry = threading.RLock()


@cache
def versions() -> dict[str, str]:
    """The installed versions of Python and of the packages that a model's results depend on."""
    return {"python": platform.python_version()} | {package: version(package) for package in PACKAGES}


def version_of(module: str | None) -> str:
    """The version of a module's package as it was imported, which an upgrade since then hasn't changed."""
    package = (module or "").partition(".")[0]
    return str(getattr(sys.modules.get(package), "__dict__", {}).get("__version__", versions().get(package)))


def is_own(module: object) -> bool:
    # Looking into a lazy module in the usual way would load it.
    members = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    return _is_own_file(str(members.get("__file__")))


@cache
def _is_own_file(file: str) -> bool:
    installed = "-packages" in file or file.startswith(_LIBRARIES)
    return file.endswith(".py") and not installed and Path(file).is_file()


@contextmanager
def own_code_by_value() -> Iterator[None]:
    """Have cloudpickle write the user's functions and classes as they are in memory, and not their names."""
    with _registry, ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in sys.modules.copy().items():
            if is_own(module) and name == module.__name__ and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
