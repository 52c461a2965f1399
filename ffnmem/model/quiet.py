"""Keep other libraries' notices off the terminal while a model is loaded or saved."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers.utils import logging as transformers_logging


@contextmanager
def quiet_libraries() -> Iterator[None]:
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # The hub's download bars stay: a download is long work.
        hook = transformers_logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **{**kw, "disable": True}))
        stack.callback(transformers_logging.set_tqdm_hook, hook)
        yield
