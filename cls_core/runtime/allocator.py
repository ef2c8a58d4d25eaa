"""Tunes how memory is managed. That affects the whole process, so only our own commands and workers do it."""

import atexit
import ctypes
import gc
import platform

# The numbers by which `mallopt` knows its settings.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def tune_memory() -> None:
    """Call it before torch is imported: garbage collection takes a quarter of that import, and slows the exit.

    And by default glibc hands large freed blocks back to the kernel, so that every step faults them in again.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 2**30)
