"""The package's own code as this process imported it. An install from git changes more often than a version.

The source is read when this module is imported. It needs only the standard library, so that it can be first.
"""

import hashlib
import os
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def _on_disk() -> str:
    """The hash of the code and data, less the figures, which compute no table."""
    paths = [*PACKAGE.rglob("[!.]*.py"), *PACKAGE.glob("facts/data/[!.]*")]
    texts = sorted(path.read_text("utf-8") for path in paths if path.parent != PACKAGE / "plot")
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


IMPORTED = _on_disk()
_PROCESS = os.urandom(8).hex()


def running() -> str:
    """A name for the code that runs. After an edit it is a mix of old and new, as in no other process."""
    now = _on_disk()
    return now if now == IMPORTED else now + _PROCESS
