"""Eviction from the bounded cache of compiled programs."""

import gc

import jax
import numpy as np
import pytest

from jspikeslab.core import compilation

pytestmark = pytest.mark.slow


def test_evicted_programs_are_freed(monkeypatch):
    def count_executables():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(compilation, "_cache", type(compilation._cache)())
    monkeypatch.setattr(compilation, "MAX_CACHED_PROGRAMS", 4)
    initial_count = count_executables()
    for size in range(10, 16):
        values = np.ones(size, np.float32)
        assert compilation.compile_program(jax.numpy.sum, values)(values).item() == size
        assert compilation.bounded_jit(jax.numpy.prod)(values).item() == 1
    assert count_executables() == initial_count + 4
