"""Keeping PyTorch's threads off the cores while the OpenCL CPU device works.

They are OpenMP's, and spin for milliseconds after each operator, which halves the speed of a short convolution. So
they get a parallel region of their own, in which they sleep until a lock is free.
"""

import ctypes
import sys
from collections.abc import Callable

import torch

_LOCK_WORDS = 16  # more than a pthread_rwlock_t has

# PyTorch's library leads to its own OpenMP, and to the C library.
_library = ctypes.CDLL(torch._C.__file__)
_has_openmp = sys.platform == "linux" and hasattr(_library, "GOMP_parallel_start")


def with_threads_asleep(work: Callable[[], object]) -> None:
    threads = torch.get_num_threads()
    if threads == 1 or not _has_openmp:
        work()
        return
    lock = (ctypes.c_long * _LOCK_WORDS)()
    _library.pthread_rwlock_init(lock, None)
    _library.pthread_rwlock_wrlock(lock)
    try:
        _library.GOMP_parallel_start(_library.pthread_rwlock_rdlock, lock, threads)
        work()
    finally:
        try:
            _library.pthread_rwlock_unlock(lock)
        finally:  # even after a Ctrl-C just now
            _library.GOMP_parallel_end()
