"""Thinning in the fixed-size draw buffer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.core.compilation import bounded_jit
from jspikeslab.families.augmentation import Draw
from jspikeslab.inference import draw_buffer

pytestmark = pytest.mark.slow


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 16), min_size=1, max_size=40).filter(any))
def test_draw_buffer_retains_evenly_spaced_steps_in_order(window_lengths):
    buffer, total_steps = Draw(None, None, np.full((1, 19), -1, np.int32)), 0
    record = bounded_jit(draw_buffer.record_draws)
    for length in window_lengths:
        window = Draw(None, None, total_steps + np.arange(16, dtype=np.int32)[None])
        buffer = record(buffer, window, np.int32(total_steps), np.int32(length))
        total_steps += length
    draws, draw_count = draw_buffer.read_draws(buffer, np.int32(total_steps))
    stride = next(2**k for k in range(10) if -(-total_steps // 2**k) <= 19)
    assert draws.sigma2[0, :draw_count].tolist() == list(range(0, total_steps, stride))
