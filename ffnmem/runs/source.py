"""A hash of the package's own source, for the keys of runs. The version number changes too rarely for that.

The source is read when this module is imported. The module needs only the standard library, so that the
package can import it before anything else.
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
    """A hash that identifies the code that is running.

    If the files have changed since import, this process may run a mix of old and new modules. The hash then
    gets a suffix that is unique to the process, so that no other process reuses its chunks.
    """
    now = _on_disk()
    return now if now == IMPORTED else now + _PROCESS
