"""Thread pools for concurrent chains, with BLAS limited to one thread."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_blas_limit = ExitStack()
_open_pool_count = 0  # the BLAS limit is process-wide, so the last pool to close removes it


@cache
def _get_blas_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401, loads the BLAS that JAX calls, so that the controller finds it

    return ThreadpoolController()


@contextmanager
def open_thread_pool(size: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `size` threads whose shutdown does not wait, so Ctrl-C is not delayed.

    BLAS is limited to one thread meanwhile: its idle threads busy-wait, and would use half of the
    CPU time.
    """
    global _open_pool_count
    with _lock:
        if not _open_pool_count:
            _blas_limit.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
        _open_pool_count += 1
    pool = ThreadPoolExecutor(size)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        with _lock:
            _open_pool_count -= 1
            if not _open_pool_count:
                _blas_limit.close()
