"""Time the first and second call in a process of each public interface, at its defaults."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from numpyro.infer import MCMC

import jspikeslab as jss
from bench import processes
from bench.processes import time_call
from jspikeslab.integrations import cli
from jspikeslab.simulate.simulator import Simulated

SHAPES = ((150, 60), (600, 3000))
"""The sampler was tuned on neither these shapes nor this design."""
DESIGN = {"s": 6, "correlation": "block", "rho": 0.7, "signal": 2.5, "signal_unit": "threshold"}
BATCH_SIZE = 16

Call = Callable[[], object]


def _prepare_fit(data: Simulated, output_directory: Path, **options: object) -> Call:
    return partial(jss.fit, data.X, data.y, **options)


def _prepare_fit_many(data: Simulated, output_directory: Path) -> Call:
    noise = np.random.default_rng(0).normal(size=(BATCH_SIZE, len(data.y)))
    return partial(jss.fit_many, data.X, data.X @ data.beta + noise)


def _prepare_fit_summary(data: Simulated, output_directory: Path) -> Call:
    X, y = data.X - data.X.mean(0, dtype=float), data.y - data.y.mean()
    return partial(jss.fit_summary, X.T @ X, y @ X, y @ y, len(y))


def _prepare_sample(data: Simulated, output_directory: Path) -> Call:
    return lambda: jax.block_until_ready(jss.sample(jax.random.key(0), data.X, data.y))


def _prepare_numpyro(data: Simulated, output_directory: Path) -> Call:
    mcmc = MCMC(jss.SpikeSlabGibbs(), num_warmup=100, num_samples=1000, progress_bar=False)
    return lambda: (
        mcmc.run(jax.random.key(0), data.X, data.y),
        np.asarray(mcmc.get_samples()["xi"]),
    )


def _prepare_sklearn(data: Simulated, output_directory: Path) -> Call:
    return lambda: jss.sklearn.SpikeSlabRegressor().fit(data.X, data.y).predict(data.X)


def _prepare_command_line(data: Simulated, output_directory: Path) -> Call:
    pd.DataFrame(data.X).add_prefix("x").assign(y=data.y).to_csv(
        output_directory / "t.csv", index=False
    )
    return partial(cli.main, ["fit", str(output_directory / "t.csv"), "--response", "y"])


def _prepare_study(data: Simulated, output_directory: Path) -> Call:
    n, p = data.X.shape
    return partial(
        jss.Study(replicates=BATCH_SIZE, data={"n": n, "p": p, **DESIGN}).run, output_directory
    )


def _prepare_diagnostics(data: Simulated, output_directory: Path) -> Call:
    post = jss.fit(data.X, data.y)
    return partial(jss.diagnostics.contraction, post, data.X, beta=data.beta, sigma=data.sigma)


def _prepare_penalized(data: Simulated, output_directory: Path) -> Call:
    return partial(jss.fit_penalized, data.X, data.y)


CALLS: dict[str, tuple[Callable[[Simulated, Path], Call], dict[str, object]]] = {
    "`fit`": (_prepare_fit, {}),
    "`fit`, binomial": (
        partial(_prepare_fit, family="binomial"),
        {"family": "binomial", "signal": 5.0},
    ),
    "`fit`, 5% of values missing": (_prepare_fit, {"missing": "mcar", "missing_rate": 0.05}),
    f"`fit_many`, {BATCH_SIZE} responses": (_prepare_fit_many, {}),
    "`fit_summary`": (_prepare_fit_summary, {}),
    "`sample`, 1000 draws": (_prepare_sample, {}),
    "`SpikeSlabGibbs`, 1000 draws": (_prepare_numpyro, {}),
    "`SpikeSlabRegressor`": (_prepare_sklearn, {}),
    "`jspikeslab fit`": (_prepare_command_line, {}),
    f"`Study`, {BATCH_SIZE} replicates": (_prepare_study, {}),
    "`diagnostics.contraction`": (_prepare_diagnostics, {}),
    "`fit_penalized`": (_prepare_penalized, {}),
}


def time_twice(name: str, n: int, p: int) -> list[float]:
    """Time a call on two data sets of one shape. Preparing its input is not timed."""
    (prepare_call, overrides), times = CALLS[name], []
    for seed in range(2):
        data = jss.simulate.dataset(n, p, seed=seed, **DESIGN | overrides)
        with (
            tempfile.TemporaryDirectory() as output_directory,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            times.append(time_call(prepare_call(data, Path(output_directory))))
    return times


def measure_interfaces(cores: int | None) -> Iterator[list[str]]:
    """Yield the table header, and then a row of times for each entry of `CALLS`."""
    yield ["call", *(f"{n} x {p}, {ordinal}" for n, p in SHAPES for ordinal in ("first", "second"))]
    for name in CALLS:
        times = (
            processes.call_in_process(time_twice, name, *shape, cores=cores) for shape in SHAPES
        )
        yield [name, *(f"{seconds:.2f}" for pair in times for seconds in pair)]
