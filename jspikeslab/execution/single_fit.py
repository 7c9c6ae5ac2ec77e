"""Run one data set, with its chains in groups on one or several workers."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ..core.chunking import get_balanced_chunk_size
from ..core.devices import get_devices, get_platform
from ..inference.state import Estimates, InferenceState
from ..inference.status import Status
from ..inference.window import Window
from ..kernels.protocol import Model
from .model_batch import ModelBatch
from .programs import LoopPrograms, RunSpecification, WindowReport, make_chain_seeds

MAX_CPU_GROUP_SIZE = 8  # chains per vmap; larger groups are no faster on a CPU

# Called with the number of steps in the window and the report after it.
WindowCallback = Callable[[int, WindowReport], None]


class Workers(NamedTuple):
    """The threads that one fit may use, and the device of each."""

    executor: Executor
    devices: Sequence[jax.Device]


class SingleRun(NamedTuple):
    """A run that has stopped."""

    report: WindowReport
    state: InferenceState
    finalize: Callable[[], Estimates]


def run_single_fit(
    model: Model,
    specification: RunSpecification,
    start: int | InferenceState,
    workers: Workers | None,
    on_window: WindowCallback,
) -> SingleRun:
    """Run from a seed or from an overflowed state until the status changes.

    Without `workers`, the chains run in this thread.
    """
    overflowed_state = start if isinstance(start, InferenceState) else None
    devices = get_devices()[:1] if workers is None else workers.devices
    budget, chain_count = specification.budget, specification.chain_count
    group_size = -(-chain_count // len(devices))
    if get_platform() == "cpu":
        group_size = get_balanced_chunk_size(group_size, MAX_CPU_GROUP_SIZE)
    host_models, uses_float64 = ModelBatch.from_model(model), jax.enable_x64.value

    advance_by_device = {}
    # In reverse, so that `programs` and `models` end on the first device, which has the state.
    for device in reversed(dict.fromkeys(devices)):
        with jax.default_device(device):
            programs = LoopPrograms(host_models, specification, (), group_size, overflowed_state)
            models = jax.device_put(host_models, device)
        advance_by_device[device] = partial(programs.advance, models)

    if overflowed_state is None:
        programs.compile_search()

    def advance_group(state: InferenceState, step_count: np.int32, group_index: int) -> Window:
        device = devices[group_index % len(devices)]
        with jax.enable_x64(uses_float64), jax.default_device(device):
            chain_indices = programs.chain_groups[group_index]
            window = advance_by_device[device](
                state.chains, state.tuning, step_count, chain_indices
            )
            window.step_count.block_until_ready()
            return window

    map_groups = map if workers is None else workers.executor.map
    seeds_or_state = (
        start if isinstance(start, InferenceState) else make_chain_seeds([start], chain_count)[0]
    )
    state, packed_report = programs.init(
        models, budget, seeds_or_state, specification.forced_indices
    )
    report = WindowReport.from_array(packed_report)
    while report.status == Status.RUNNING:
        state = programs.run_search(models, state, report.requires_search)
        step_count = np.int32(min(int(report.window_steps), programs.window_length))
        advance = partial(advance_group, state, step_count)
        windows = list(map_groups(advance, range(len(programs.chain_groups))))
        state, packed_report = programs.update(models, budget, state, windows)
        report = WindowReport.from_array(packed_report)
        on_window(int(step_count), report)
    return SingleRun(report, state, partial(programs.finalize, models, budget, state))
