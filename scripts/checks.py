"""The command line and the cost measurement that the scripts of several checks share."""

import argparse
import time
from collections.abc import Callable, Mapping

import numpy as np

MAX_Z_SCORE, MAX_COST_RATIO = 5.0, 3.0
SEED_COUNT = 8


def measure_cost(compute_pips: Callable[[int], np.ndarray]) -> np.ndarray:
    """Return the CPU seconds of a run and its cost, after one run that compiles."""
    compute_pips(0)
    runs, seconds = [], []
    for seed in range(1, SEED_COUNT + 1):
        start = time.process_time()
        runs.append(compute_pips(seed))
        seconds.append(time.process_time() - start)
    # The median excludes a run that compiles for another capacity.
    return np.median(seconds) * np.array([1, np.var(runs, axis=0, ddof=1).sum()])


def run_checks(checks: Mapping[str, Callable[[], bool]], usage: str) -> int:
    """Run the checks that the command line names, by default all, and return the exit status."""
    parser = argparse.ArgumentParser(description=usage.splitlines()[0])
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(checks)}")
    results = {name: checks[name]() for name in parser.parse_args().checks or checks}
    print({name: "met" if is_met else "MISSED" for name, is_met in results.items()})
    return 0 if all(results.values()) else 1
