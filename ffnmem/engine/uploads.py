"""Send a pass's many small arrays to the device together, since a GPU waits for each copy."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Upload = Callable[[], Tensor]


class Uploads:
    """`add` queues an array. The first use of any of them sends all that are queued, in one copy a dtype."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._queued: dict[type, dict[int, np.ndarray]] = {}
        self._sent: dict[int, Tensor] = {}
        self._count = 0

    def add(self, array: ArrayLike, dtype: type = np.int64) -> Upload:
        self._count += 1
        self._queued.setdefault(dtype, {})[self._count] = np.asarray(array, dtype=dtype)
        return partial(self._tensor, dtype, self._count)

    def _tensor(self, dtype: type, number: int) -> Tensor:
        if number not in self._sent:
            arrays = self._queued.pop(dtype)
            joined = torch.from_numpy(np.concatenate([own.ravel() for own in arrays.values()]))
            parts = joined.to(self.device).split([own.size for own in arrays.values()])
            self._sent |= {
                n: part.view(own.shape) for (n, own), part in zip(arrays.items(), parts, strict=True)
            }
        return self._sent[number]
