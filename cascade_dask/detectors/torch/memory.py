"""How large an input a network can take in a worker's memory."""

from collections.abc import Callable
from typing import Any

import torch

# A worker that holds a model is sized for 2 GiB. A layer has its input, its output and a U-Net's skips in memory.
_WORKER_BYTES = 2**31
_LIVE_TENSORS = 4
_MOST_VOXELS = 2**22


def largest_input(call: Callable[[], object], voxels: int) -> int:
    """The most voxels that a network can take in a worker's memory, judged by a `call` of it on `voxels`."""
    with _LargestTensor() as largest:
        call()
    return min(_WORKER_BYTES * voxels // (_LIVE_TENSORS * largest.nbytes), _MOST_VOXELS)


class _LargestTensor(torch.overrides.TorchFunctionMode):
    """Notes the size of the largest tensor that torch returns in this thread."""

    nbytes = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result
