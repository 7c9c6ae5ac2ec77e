"""Available host memory under cgroup and address space limits."""

import numpy as np
import psutil
import pytest

import jspikeslab as jss
from jspikeslab.execution import host_memory

linux_only = pytest.mark.skipif(
    not psutil.LINUX, reason="requires Linux cgroups and resource limits"
)


@linux_only
@pytest.mark.parametrize(
    ("controller", "limit_file", "usage_file", "cache_key", "unlimited"),
    [
        ("", "memory.max", "memory.current", "inactive_file", "max"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", 2**63),
    ],
)
def test_parent_cgroup_limit_bounds_free_memory(
    controller, limit_file, usage_file, cache_key, unlimited, tmp_path, monkeypatch
):
    for group, limit in (("job", 1_000_000_000), ("job/step", unlimited)):
        directory = tmp_path / controller / group
        directory.mkdir(parents=True)
        (directory / limit_file).write_text(f"{limit}\n")
        (directory / usage_file).write_text("400000000\n")
        (directory / "memory.stat").write_text(f"anon 300000000\n{cache_key} 100000000\n")
    (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/\n0:{controller}:/job/step\n")
    monkeypatch.setattr(host_memory, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", tmp_path)
    assert host_memory.get_free_host_bytes() == 700_000_000 - host_memory.COMPILER_RESERVE_BYTES
    with pytest.raises(MemoryError, match=r"0\.2 GB are available.*copies of R"):
        jss.fit_summary(z=np.ones(4000), R=np.broadcast_to(1.0, (4000, 4000)), n=100)


@linux_only
def test_fit_above_address_space_limit_raises_memory_error():
    X, process = np.random.default_rng(0).normal(size=(40, 10)), psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2 * 10**9, limits[1]))
    try:
        with pytest.raises(MemoryError, match=r"requires about 6\.1 GB.*lower num_samples"):
            jss.fit(X, X[:, 0], num_chains=16, num_samples=10**6)
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)
