"""Time a sampler over several seeds, in a separate process, and cache the result."""

import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import baselines
from bench.processes import SamplerError, start_process
from bench.workloads import Problem
from jspikeslab.io.files import write_atomically

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
CALIBRATION_SEED = 1_000_000
CALIBRATION_ROUNDS = 10
MAX_EFFORT_GROWTH = 30.0
TARGET_TIME_MARGIN = 1.15
MIN_RUN_TIME_MULTIPLE = 3.0
"""The minimum run time as a multiple of the time at effort 1, so that set-up does not dominate."""

# Maps (effort, seed) to (seconds, compilation seconds, PIPs).
Run = Callable[[float, int], tuple[float, float, np.ndarray]]


class Runs(NamedTuple):
    """The PIPs (seed, p) and CPU seconds (seed,) of runs at one effort, excluding compilation."""

    pips: np.ndarray
    seconds: np.ndarray
    effort: float
    compile_seconds: float

    @property
    def variance(self) -> np.ndarray:
        """The variance of each PIP across seeds."""
        return self.pips.var(axis=0, ddof=1)

    @property
    def cost(self) -> float:
        """The summed variance of the PIPs times the seconds per run. Lower is better."""
        return float(self.variance.sum() * self.seconds.mean())


def calibrate_effort(run_once: Run, seconds: float) -> float:
    """Return an effort at which a run takes `seconds` or a little more."""
    effort, min_seconds = 1.0, run_once(1.0, CALIBRATION_SEED)[0]
    target_seconds, elapsed_seconds = max(seconds, MIN_RUN_TIME_MULTIPLE * min_seconds), min_seconds
    for _ in range(CALIBRATION_ROUNDS):
        growth = min(
            MAX_EFFORT_GROWTH,
            (TARGET_TIME_MARGIN * target_seconds - min_seconds)
            / max(elapsed_seconds - min_seconds, 1e-9),
        )
        if elapsed_seconds > (min_seconds + target_seconds) / 2:  # near enough to extrapolate
            return effort * growth
        effort *= growth
        elapsed_seconds = run_once(effort, CALIBRATION_SEED)[0]
    return effort


@dataclass
class BenchmarkRunner:
    """Measures samplers and caches their runs. The cache is ignored for the samplers in `redo`."""

    output_directory: Path
    baseline_python: str = sys.executable
    rscript: str = "Rscript"
    cores: int | None = 1  # None means all cores and accelerators
    redo: frozenset[str] = frozenset()
    data_directory: Path | None = None
    _updated_paths: set[Path] = field(default_factory=set)

    def measure(
        self, label: str, problem: Problem, sampler: str, seed_count: int, seconds: float
    ) -> Runs:
        """Return the cached runs for these data and settings, or run the sampler and cache them."""
        digest = zlib.crc32(np.float32([problem.s, *problem.y, *problem.X[0]]).tobytes())
        path = (
            self.output_directory / f"{label}_{sampler}_{seed_count}x{seconds:g}s_{digest:08x}.npz"
        )
        if path.exists() and (sampler not in self.redo or path in self._updated_paths):
            with np.load(path) as cached:
                return Runs(**{name: cached[name][()] for name in Runs._fields})
        print(f"{label}: running {sampler}, {seed_count} x {seconds:g} s", file=sys.stderr)
        runs = self._run_sampler(problem, sampler, seed_count, seconds)
        with write_atomically(path) as temporary_path:
            np.savez_compressed(temporary_path, **runs._asdict())
        self._updated_paths.add(path)
        return runs

    def _run_sampler(self, problem: Problem, sampler: str, seed_count: int, seconds: float) -> Runs:
        compile_times: list[float] = []
        with self._start_worker(problem, sampler) as request_run:

            def run_once(effort: float, seed: int) -> tuple[float, float, np.ndarray]:
                reply = request_run(effort, seed)
                compile_times.append(reply[1])
                return reply

            effort = calibrate_effort(run_once, seconds)
            times, _, pips = zip(
                *(run_once(effort, seed) for seed in range(seed_count)), strict=True
            )
        return Runs(np.array(pips), np.array(times), effort, sum(compile_times))

    def _get_worker_command(self, sampler: str) -> list[str]:
        if sampler == "BGLR":
            return [self.rscript, str(PACKAGE_DIRECTORY / "bglr.R")]
        python = self.baseline_python if sampler in baselines.SAMPLERS else sys.executable
        return [python, "-m", "bench.worker"]

    @contextmanager
    def _start_worker(self, problem: Problem, sampler: str) -> Iterator[Run]:
        with tempfile.NamedTemporaryFile(suffix=".bin") as data_file:
            np.vstack([problem.y, problem.X.T]).astype(np.float64, copy=False).tofile(
                data_file.name
            )
            arguments = (sampler, data_file.name, *problem.X.shape, problem.s, problem.family)
            with start_process(
                [*self._get_worker_command(sampler), *map(str, arguments)], self.cores
            ) as process:

                def request_run(effort: float, seed: int) -> tuple[float, float, np.ndarray]:
                    assert process.stdin and process.stdout
                    os.write(process.stdin.fileno(), f"{effort} {seed}\n".encode())
                    reply = np.array(process.stdout.readline().split(), dtype=float)
                    if len(reply) != problem.X.shape[1] + 2:
                        raise SamplerError(f"{sampler} returned no result; see its message above.")
                    return reply[0], reply[1], reply[2:]

                yield request_run
