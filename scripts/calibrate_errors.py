"""Compare `pip_mcse` with the standard deviation of the PIPs over seeds, under default settings.

The ratio is the root mean square, over variables, of a PIP's standard deviation divided by its
reported standard error. Its expected value is about 1.

    python scripts/calibrate_errors.py [--seeds 400] [--correlation 0.8] [--batch-size N] [CASE ...]
"""

import argparse

import jax
import numpy as np

import jspikeslab as jss

CASES = ("gaussian", "binary", "missing", "sample")
N, P = 60, 8


def measure_ratio(case: str, seed_count: int, correlation: float, batch_size: int | None) -> float:
    """Fit one data set with `seed_count` seeds, and return the ratio."""
    X, y, *_ = jss.simulate.dataset(
        N, P, s=2, signal=0.4, correlation="equicorrelated", rho=correlation
    )
    if case == "sample":  # one chain, whose standard error is estimated from batch means
        keys = jax.random.split(jax.random.key(0), seed_count)
        result = jax.vmap(lambda key: jss.sample(key, X, y, num_warmup=32, num_samples=256))(keys)
    else:
        options: dict[str, object] = {"batch_size": batch_size, "progress": False}
        if case == "binary":
            y, options["family"] = y > np.median(y), "binomial"
        if case == "missing":
            X = np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.nan, X)
        result = jss.fit_many(X, [y] * seed_count, **options)
    variance_ratios = np.var(result.pip, axis=0, ddof=1) / np.square(result.pip_mcse).mean(0)
    return float(np.sqrt(variance_ratios.mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {CASES}")
    parser.add_argument("--seeds", type=int, default=400)
    parser.add_argument("--correlation", type=float, default=0.8)
    parser.add_argument("--batch-size", type=int)
    options = parser.parse_args()
    if unknown_names := set(options.cases) - set(CASES):
        parser.error(f"CASE must be one of {CASES}, got {sorted(unknown_names)}")
    for case in options.cases or CASES:
        ratio = measure_ratio(case, options.seeds, options.correlation, options.batch_size)
        print(f"{case:10} {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
