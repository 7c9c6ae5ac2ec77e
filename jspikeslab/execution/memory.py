"""Memory estimates: reject a fit that exceeds the available memory, and compute batch sizes."""

import numpy as np

from ..adaptation.modes.projections import get_sketch_length
from ..core.devices import get_device_memory, get_devices, get_platform
from ..data import design_builder
from ..data.dataset import Dataset
from ..families.random_intercepts import count_effects
from ..inference.accumulator import count_segments
from ..inference.loop import get_window_length
from ..kernels.jump_kernel import get_screened_limit
from ..kernels.protocol import Model
from ..kernels.working_set import get_auxiliary_count
from ..priors.distributions import is_dirac, unwrap_distribution
from ..priors.spike_slab import SpikeSlab
from .attempts import Attempt
from .host_memory import get_free_host_bytes
from .settings import Settings

MAX_COLUMNS = 2**25  # each column needs a few of the proposal's 2**30 units of mass
ARRAYS_PER_CHAIN = 10  # peak number of arrays of length p
GIGABYTE = 1e9
MIN_CHECKED_BYTES = 1e8  # smaller fits skip the system query, which would slow large batches
DEFAULT_DEVICE_MEMORY = 2**34  # in bytes, for a device that reports no limit
# Two chunks of data sets run on a device at a time. Each may use `DATA_FRACTION` of its memory for
# data, `POOL_FRACTION` for the state pool, and `POOL_FRACTION` again for the running batch.
DATA_FRACTION, POOL_FRACTION = 0.1, 0.15
DATA_COPY_COUNT = 3  # copies of each X on the device: original, standardised, and gathered
MAX_CHUNK_SIZE = 4096  # data sets that a worker processes at a time


def check_memory(
    dataset: Dataset, prior: SpikeSlab, settings: Settings, has_groups: bool = False
) -> None:
    """Raise MemoryError if a fit exceeds the available memory, or ValueError for too large a p."""
    if dataset.p > MAX_COLUMNS:
        raise ValueError(
            f"X must have at most {MAX_COLUMNS:,} columns, got {dataset.p:,}. If its rows are the "
            "variables, pass X.T; otherwise screen the columns first."
        )
    sizes = _estimate_fit_bytes(dataset, prior, settings)
    if has_groups and not design_builder.is_tall(dataset):
        purpose = f"the groups' basis, a {settings.dtype} copy of X: pass groups=range({dataset.p})"
        sizes[purpose] = dataset.X.size * settings.dtype.itemsize
    check_allocations(sizes)


def check_allocations(sizes: dict[str, int]) -> None:
    """Raise MemoryError if `sizes`, in bytes and keyed by purpose, exceed the available memory."""
    total_bytes = sum(sizes.values())
    if total_bytes > MIN_CHECKED_BYTES and total_bytes > (free_bytes := get_free_bytes()):
        raise MemoryError(
            f"This fit requires about {total_bytes / GIGABYTE:,.1f} GB of memory, but "
            f"{free_bytes / GIGABYTE:,.1f} GB are available. The largest allocation is for "
            f"{max(sizes, key=sizes.__getitem__)}."
        )


def get_free_bytes() -> float:
    """Return the bytes that a fit may allocate: the minimum over the host and the device."""
    return min(get_free_host_bytes(), get_device_memory() or np.inf)


def get_chunk_size(element_count: int, dataset_count: int) -> int:
    """Return the number of data sets per chunk, for `element_count` elements in each X."""
    if get_platform() == "cpu":
        return 1
    memory_bytes = DATA_FRACTION * (get_device_memory() or DEFAULT_DEVICE_MEMORY)
    max_size = np.clip(
        memory_bytes // (8 * DATA_COPY_COUNT * max(element_count, 1)), 1, MAX_CHUNK_SIZE
    )
    device_count = len(get_devices())
    chunk_count = device_count * -(-dataset_count // (int(max_size) * device_count))
    return -(-dataset_count // chunk_count)


def get_pool_limits(model: Model, attempt: Attempt) -> tuple[int, int]:
    """Return the maximum pool size and batch size that fit in device memory, as powers of 2."""
    (p, n), capacity = model.design.columns.shape[-2:], attempt.capacity
    _, _, chain_count, draw_buffer_length = attempt.build_run_specification(model)
    screened_count = min(get_screened_limit(capacity, model.augmentation is not None), p)
    working_set_size = screened_count + get_auxiliary_count(capacity)
    draw_size = capacity + (p if model.kernel.has_continuous_spike else capacity)
    draw_size += count_effects(model.augmentation)
    state_size = screened_count * (n + 9 * screened_count) + chain_count * (
        ARRAYS_PER_CHAIN * count_segments(chain_count) * p + draw_buffer_length * draw_size
    )
    step_size = (4 * n + 6 * capacity) * working_set_size
    if model.augmentation is not None or model.kernel.has_continuous_spike:
        step_size += n * p
    trace_size = get_window_length(chain_count) * (4 * working_set_size + 2 * draw_size)
    # A state has two copies while the pool is concatenated, and two more during its batch's update.
    sizes = 2 * state_size, 2 * state_size + chain_count * (step_size + trace_size)
    memory_bytes = POOL_FRACTION * (get_device_memory() or DEFAULT_DEVICE_MEMORY)
    counts = np.maximum(memory_bytes / np.array(sizes) / attempt.settings.dtype.itemsize, 1)
    pool_size, batch_size = 2 ** np.log2(counts).astype(int)
    return int(pool_size if batch_size > 1 else 1), int(batch_size)


def _estimate_fit_bytes(dataset: Dataset, prior: SpikeSlab, settings: Settings) -> dict[str, int]:
    """Return the bytes of a fit's largest arrays, keyed by "purpose: remedy"."""
    p, itemsize, capacity = dataset.p, settings.dtype.itemsize, settings.initial_capacity
    n, chain_count = p + 1 if design_builder.is_tall(dataset) else dataset.n, settings.chain_count
    has_continuous_spike = not is_dirac(unwrap_distribution(prior.spike))
    is_augmented = design_builder.is_augmented(dataset)
    keeps_dtype = design_builder.can_keep_dtype(dataset, settings.dtype)
    element_bytes = dataset.X.itemsize if keeps_dtype else itemsize
    is_whitened = prior.is_gaussian_pair and not is_augmented
    resident_column_count = capacity + get_auxiliary_count(capacity)
    resident_column_count += is_augmented * get_screened_limit(capacity, is_augmented)
    spike_bytes = has_continuous_spike * itemsize * (2 * p + 4 * n * is_whitened) * n
    chain_bytes = itemsize * (ARRAYS_PER_CHAIN * p + min(resident_column_count, p) * n)
    draw_bytes = 2 * itemsize * (p if has_continuous_spike else capacity)
    if dataset.row_inputs.clusters is not None:
        draw_bytes += 2 * itemsize * len(np.unique(dataset.row_inputs.clusters))
    return {
        "a copy of X: store it as int8 or float32, or remove columns": n * p * element_bytes,
        "the continuous spike: use a Dirac spike": spike_bytes,
        "the mode search: remove columns": 8 * p * get_sketch_length(p, n),
        "the chains: lower num_chains": chain_count * chain_bytes,
        "the draws: lower num_samples": chain_count * (settings.num_samples or 0) * draw_bytes,
    }
