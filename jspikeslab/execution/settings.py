"""The run options that all fitting functions share, and their validation."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.typing import DTypeLike

from ..core.devices import get_devices, get_platform
from ..core.validation import validate_choice, validate_integer, validate_real

CPU_CHAIN_COUNT, CHAINS_PER_ACCELERATOR, BATCH_CHAIN_COUNT = 16, 128, 8
# In addition to the `always` columns. A larger capacity slows each step, but growth recompiles.
INITIAL_CAPACITY, BATCH_INITIAL_CAPACITY = 24, 16
DEFAULT_MAX_DRAWS, REFERENCE_CAPACITY = 500_000, 32


@dataclass(frozen=True)
class Settings:
    """The keywords of `fit` that control the run. `max_draws` counts over all chains."""

    pip_tol: float
    num_chains: int | None
    num_warmup: int | None
    num_samples: int | None
    max_draws: int | None
    dtype: np.dtype
    is_batched: bool = False  # whether this is one of many concurrent fits

    def to_batched(self) -> "Settings":
        """Return the settings for one of many fits, which runs fewer chains and draws."""
        return replace(self, is_batched=True)

    @property
    def has_automatic_length(self) -> bool:
        """Whether `num_warmup` and `num_samples` are both None."""
        return self.num_warmup is None and self.num_samples is None

    @property
    def initial_capacity(self) -> int:
        return BATCH_INITIAL_CAPACITY if self.is_batched else INITIAL_CAPACITY

    @property
    def chain_count(self) -> int:
        """`num_chains`, or its default, which does not depend on the number of CPU cores."""
        if self.num_chains is not None:
            return self.num_chains
        if self.is_batched:
            return BATCH_CHAIN_COUNT
        is_cpu = get_platform() == "cpu"
        return CPU_CHAIN_COUNT if is_cpu else CHAINS_PER_ACCELERATOR * len(get_devices())

    def get_max_draws(self, capacity: int) -> int:
        """Return `max_draws`. Its default is lower for large models, whose draws cost more."""
        default = DEFAULT_MAX_DRAWS * REFERENCE_CAPACITY // max(capacity, REFERENCE_CAPACITY)
        return self.max_draws or default

    def use_precision(self) -> AbstractContextManager[None]:
        """Return a context in which this thread computes in `dtype`. No global flag changes."""
        return jax.enable_x64(self.dtype == np.float64)


def validate_settings(
    pip_tol: float,
    num_chains: int | None,
    num_warmup: int | None,
    num_samples: int | None,
    max_draws: int | None,
    dtype: DTypeLike | None,
) -> Settings:
    """Return the validated settings, or raise ValueError for an invalid option."""
    if num_samples is not None and max_draws is not None:
        raise ValueError(
            f"num_samples and max_draws are mutually exclusive, got num_samples={num_samples!r} "
            f"and max_draws={max_draws!r}. num_samples fixes the length of the run, so omit one."
        )
    if dtype is None:
        dtype = "float32" if get_platform() == "tpu" else "float64"
    dtype_name = getattr(dtype, "__name__", str(dtype))
    return Settings(
        validate_real("pip_tol", pip_tol, "in (0, 1)", lambda tol: 0 < tol < 1),
        None if num_chains is None else validate_integer("num_chains", num_chains, 1, 2**16),
        None if num_warmup is None else validate_integer("num_warmup", num_warmup, 0),
        None if num_samples is None else validate_integer("num_samples", num_samples, 2),
        None if max_draws is None else validate_integer("max_draws", max_draws, 1),
        np.dtype(validate_choice("dtype", dtype_name, ("float32", "float64"))),
    )
