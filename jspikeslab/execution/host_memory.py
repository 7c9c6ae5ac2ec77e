"""The host memory that this process may still allocate, under its cgroup and resource limits."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

COMPILER_RESERVE_BYTES = 500_000_000  # subtracted from a hard limit, to allow for compilation
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


class CgroupFiles(NamedTuple):
    """The names of a memory controller's files, and of the page cache in its `memory.stat`."""

    limit: str
    usage: str
    cache_keys: tuple[str, ...]


# Keyed by the controller in `CGROUP_MEMBERSHIP`, which is also its directory: "" for version 2.
CGROUP_FILES = {
    "": CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": CgroupFiles(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def get_free_host_bytes() -> int:
    """Return the minimum of the available physical memory and the bytes under each limit."""
    limits = [*_iterate_cgroup_free_bytes(), *_iterate_rlimit_free_bytes()] if psutil.LINUX else []
    free_bytes = min(limits, default=math.inf) - COMPILER_RESERVE_BYTES
    return int(max(min(psutil.virtual_memory().available, free_bytes), 0))


def _iterate_rlimit_free_bytes() -> Iterator[int]:
    """Yield the bytes available under `ulimit -v` and `ulimit -d`."""
    process = psutil.Process()
    usage = process.memory_info()
    for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - used_bytes


def _iterate_cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes available in this process's cgroup and its ancestors, with the page cache."""
    for line in _read_text(CGROUP_MEMBERSHIP).splitlines():
        _, controller, path = line.split(":", 2)
        if (files := CGROUP_FILES.get(controller)) is None:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = CGROUP_ROOT / controller / ancestor
            if (limit := _read_text(directory / files.limit)).isdigit():
                statistics = map(str.split, _read_text(directory / "memory.stat").splitlines())
                cache_bytes = sum(
                    int(value) for key, value in statistics if key in files.cache_keys
                )
                yield int(limit) - int(_read_text(directory / files.usage) or 0) + cache_bytes


def _read_text(path: Path) -> str:
    """Return a file's text, or "" if it is unreadable, as it may be in a container."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
