"""Tunes the C allocator. That affects the whole process, so only our own commands and workers do it."""

import ctypes
import platform

# The numbers by which `mallopt` knows its settings.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """By default glibc hands large freed blocks back to the kernel, and every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 2**30)
