"""Settings for glibc's memory allocator.

Without them it gives each block's large arrays back to the system, and faults them in again for the next block.
"""

import ctypes
import platform

ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_ARENA_MAX": "2"}
"""The environment of the workers that a run starts."""


def release_memory() -> None:
    """Give the freed memory that glibc keeps back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
