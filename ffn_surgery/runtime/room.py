"""Work that may not fit in a device's memory."""

import gc
from collections.abc import Callable

import torch


def fits(work: Callable[[], object]) -> bool:
    """Whether it ran. If not, what it held has been freed."""
    try:
        work()
    except torch.OutOfMemoryError:
        pass
    else:
        return True
    # Only now has the error let go of the frames that hold the tensors.
    gc.collect()
    return False


def largest_that_fits(size: int, attempt: Callable[[int], bool]) -> int:
    """`size`, halved until the attempt succeeds."""
    while not attempt(size):
        if size <= 1:
            raise torch.OutOfMemoryError("Not even one row fits on the device.")
        size = (size + 1) // 2
    return size
