"""The lengths of warm-up and sampling epochs, and their division into segments."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.inference import schedule


def list_warmup_epoch_lengths(num_warmup, stationary_from=np.inf):
    budget = schedule.make_budget(num_warmup=num_warmup, min_steps=32)
    current_schedule, lengths = schedule.init_schedule(budget), []
    while current_schedule.is_warmup:
        lengths.append(int(current_schedule.epoch_length))
        current_schedule = schedule.advance_schedule(
            current_schedule, current_schedule.epoch_length
        )
        current_schedule = schedule.plan_warmup_epoch(
            current_schedule, budget, sum(lengths) >= stationary_from
        )
    assert (current_schedule.epoch_length, current_schedule.phase_steps) == (32, 0)
    return lengths


@pytest.mark.parametrize(
    ("stationary_from", "expected"),
    [(0, [2, 2, 4]), (20, [2, 2, 4, 8, 16]), (np.inf, [2, 2, 4, 8, 16, 32, 64, 128, 256])],
)
def test_automatic_warmup_doubles_until_stationary(stationary_from, expected):
    assert list_warmup_epoch_lengths(None, stationary_from) == expected


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 3000))
def test_fixed_warmup_epochs_sum_to_num_warmup(num_warmup):
    lengths = list_warmup_epoch_lengths(num_warmup, stationary_from=0)
    assert sum(lengths) == num_warmup
    assert lengths[1:] == sorted(lengths[1:]) and all(lengths)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 16))
def test_segments_divide_epoch_evenly(length, segment_count):
    budget = schedule.make_budget(num_warmup=0, num_samples=length)
    current_schedule, sizes = schedule.init_schedule(budget), np.zeros(segment_count, int)
    while current_schedule.epoch_steps < length:
        segment, step_count = schedule.locate_segment(current_schedule, segment_count)
        assert step_count > 0 and not sizes[segment:].any()
        sizes[segment] = step_count
        current_schedule = schedule.advance_schedule(current_schedule, step_count)
    assert sizes.sum() == length and np.ptp(sizes) <= 1


@pytest.mark.parametrize(
    ("max_mcse", "expected_length", "adapts"),
    [(0.0101, 40, False), (0.015, 436, False), (0.03, 640, False), (0.05, 1280, True)],
)
def test_next_epoch_length_follows_projected_mcse(max_mcse, expected_length, adapts):
    budget = schedule.make_budget(pip_tol=0.01, num_warmup=None, min_steps=32)
    current_schedule = schedule.init_schedule(budget)._replace(
        accumulated_steps=320, phase_steps=320
    )
    next_schedule = schedule.plan_sampling_epoch(
        current_schedule, budget, max_mcse, 320.0, False, True
    )
    assert next_schedule.epoch_length == pytest.approx(expected_length, abs=1)
    assert (next_schedule.accumulated_steps == 0) == adapts
