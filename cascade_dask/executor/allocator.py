"""Settings for glibc's memory allocator.

Without them it gives each block's large arrays back to the system, and faults them in again for the next block.
"""

import ctypes
import os
import platform
import threading

ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_ARENA_MAX": "2"}
"""The environment of the workers that a run starts."""

_RESERVE_BYTES = 2**28
_PIECE_BYTES = 120_000
"""Under the 128 KiB from which glibc maps memory apart from its heap."""


def release_memory() -> None:
    """Give the freed memory that glibc keeps back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class HeapReserve:
    """For a worker without `ALLOCATOR`: has threads reuse their large arrays' memory all the same, until `release`.

    glibc serves any request from free space in a thread's heap if it can, and shrinks the heap only from its end. So
    small pieces are taken, and all but the last are freed again. No setting changes, and unused space takes no memory.
    """

    def __init__(self) -> None:
        self._last_pieces: dict[int, int] = {}

    def extend_to_this_thread(self) -> None:
        is_needed = "MALLOC_MMAP_THRESHOLD_" not in os.environ and platform.libc_ver()[0] == "glibc"
        if threading.get_ident() in self._last_pieces or not is_needed:
            return
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        *pieces, last = [libc.malloc(_PIECE_BYTES) for _ in range(_RESERVE_BYTES // _PIECE_BYTES)]
        self._last_pieces[threading.get_ident()] = last
        _free(pieces)

    def release(self) -> None:
        pieces, self._last_pieces = self._last_pieces, {}
        if pieces:
            _free(list(pieces.values()))
            release_memory()


def _free(addresses: list[int]) -> None:
    free = ctypes.CDLL(None).free
    for address in addresses:
        free(ctypes.c_void_p(address))
