"""The devices and cores that this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax


def get_devices() -> list[jax.Device]:
    """Return the device of an enclosing `jax.default_device`, or else all local devices."""
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)
    return [default]


def get_platform() -> str:
    """Return "cpu", "gpu" or "tpu"."""
    return get_devices()[0].platform


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_worker_devices() -> list[jax.Device]:
    """Return the device of each worker thread: one worker an accelerator, or one a CPU core."""
    devices = get_devices()
    worker_count = len(devices)
    if get_platform() == "cpu":
        worker_count = max(count_usable_cores(), worker_count)
    return [devices[i % len(devices)] for i in range(worker_count)]


@contextmanager
def use_float64() -> Iterator[None]:
    """Compute in float64 in this thread: on the current device, or on the host if that is a TPU."""
    device = jax.local_devices(backend="cpu")[0] if get_platform() == "tpu" else get_devices()[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield


def get_device_memory() -> int | None:
    """Return the bytes that JAX may allocate on one device, or None if it reports no limit."""
    return (get_devices()[0].memory_stats() or {}).get("bytes_limit")
