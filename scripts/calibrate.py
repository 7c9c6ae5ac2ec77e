"""Geweke's test of every kernel for a Gaussian response, with more columns than rows.

Parameters drawn from the prior are an exact draw from the posterior of the data that they generate.
A correct kernel that starts there preserves the joint distribution of parameters and data, so the
change in any statistic of them has mean 0. The draws come from SciPy, and the tuning is arbitrary.

    python scripts/calibrate.py [--replicates 20000] [CASE ...]
"""

import argparse
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats
from scipy.stats.distributions import rv_frozen

import jspikeslab as jss
from jspikeslab.adaptation.screened_set import select_screened_set
from jspikeslab.core.compilation import bounded_jit
from jspikeslab.data import design_builder
from jspikeslab.inference.window import advance_chains
from jspikeslab.kernels import model_builder, sweep_builder
from jspikeslab.kernels.collapsed import CollapsedKernel
from jspikeslab.kernels.protocol import Model
from jspikeslab.kernels.state import State, Tuning
from jspikeslab.kernels.sweep import SweepKernel

CHAIN_COUNT, STEP_COUNT = 8, 2
MAX_Z_SCORE = 4.5  # a correct kernel exceeds it for 1 statistic in 150,000
MAX_MODEL_SIZE = 7
G = 5.0


class DistributionPair(NamedTuple):
    """One distribution, for the kernel and for the simulation of the data."""

    numpyro: dist.Distribution
    scipy: rv_frozen | None  # None for a Dirac spike or a g-prior


DIRAC = DistributionPair(dist.Delta(0.0), None)
G_PRIOR = DistributionPair(jss.GPrior(G), None)
NORMAL = DistributionPair(dist.Normal(0.0, 0.7), stats.norm(0, 0.7))
CAUCHY = DistributionPair(dist.Cauchy(0.0, 0.5), stats.cauchy(0, 0.5))
STUDENT = DistributionPair(dist.StudentT(3.0, 0.0, 0.5), stats.t(3, 0, 0.5))
LAPLACE = DistributionPair(dist.Laplace(0.0, 0.6), stats.laplace(0, 0.6))
UNIFORM = DistributionPair(dist.Uniform(-0.5, 1.5), stats.uniform(-0.5, 2))
NARROW_NORMAL = DistributionPair(dist.Normal(0.0, 0.2), stats.norm(0, 0.2))
NARROW_LAPLACE = DistributionPair(dist.Laplace(0.0, 0.1), stats.laplace(0, 0.1))
INVERSE_GAMMA = DistributionPair(dist.InverseGamma(3.0, 4.0), stats.invgamma(3, scale=4))
LOG_NORMAL = DistributionPair(dist.LogNormal(0.5, 0.8), stats.lognorm(0.8, scale=np.exp(0.5)))


class Case(NamedTuple):
    kernel_name: str
    slab: DistributionPair
    spike: DistributionPair = DIRAC
    variance: DistributionPair = INVERSE_GAMMA
    scale_by_sigma: bool = True
    n: int = 7
    p: int = 12
    dtype: str = "float64"


MIXTURE = "collapsed, scale mixture"
QUICK_CASES = {  # those that the test suite runs
    "normal": Case("collapsed", NORMAL),
    "cauchy": Case(MIXTURE, CAUCHY),
    "g-prior": Case("collapsed", G_PRIOR),
    "whitened": Case("collapsed, whitened", NORMAL, NARROW_NORMAL),
    "generic": Case("generic", LAPLACE, NARROW_LAPLACE),
    "screened": Case("collapsed", NORMAL, n=12, p=400),
    "sweep": Case("sweep", NORMAL),
}
CASES = QUICK_CASES | {
    "student, log-normal": Case(MIXTURE, STUDENT, variance=LOG_NORMAL),
    "laplace, unscaled": Case(MIXTURE, LAPLACE, scale_by_sigma=False),
    "cauchy, screened, float32": Case(MIXTURE, CAUCHY, n=12, p=400, dtype="float32"),
    "generic, dirac, unscaled": Case("generic", UNIFORM, variance=LOG_NORMAL, scale_by_sigma=False),
    "generic, screened": Case("generic", UNIFORM, NARROW_NORMAL, n=12, p=400),
    "sweep, cauchy": Case("sweep", CAUCHY),
}


class Parameters(NamedTuple):
    """Model parameters, with optional leading axes for replicates and chains."""

    xi: np.ndarray
    beta: np.ndarray
    sigma2: np.ndarray


class GewekeResult(NamedTuple):
    z_scores: dict[str, float]  # each statistic's mean change, in standard errors
    moved_fraction: float  # of the chains whose final model is not their initial one

    def find_largest_z_score(self) -> tuple[str, float]:
        """Return the name and the z-score of the statistic with the largest absolute z-score."""
        return max(self.z_scores.items(), key=lambda item: abs(item[1]))


def make_design(case: Case, rng: np.random.Generator) -> np.ndarray:
    """Return correlated, standardised columns, of which one is a duplicate and one a sum."""
    X = rng.normal(size=(case.n, case.p)) + rng.normal(size=(case.n, 1))
    X[:, 1], X[:, 4] = X[:, 0], X[:, 2] + X[:, 3]
    return (X - X.mean(0)) / X.std(0)


def compute_log_size_weights(p: int) -> np.ndarray:
    """Return weights that increase up to `MAX_MODEL_SIZE`, so that the rank limit n - 1 binds."""
    sizes = np.arange(p + 1)
    return np.where(sizes <= MAX_MODEL_SIZE, 0.2 * sizes, -np.inf)


def draw_model(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an inclusion vector from the model prior, rejecting rank-deficient models."""
    p = X.shape[1]
    weights = np.exp(compute_log_size_weights(p))
    while True:
        xi = rng.permutation(p) < rng.choice(p + 1, p=weights / weights.sum())
        if np.linalg.matrix_rank(X[:, xi], 1e-8) == xi.sum():
            return xi


def draw_prior(case: Case, X: np.ndarray, draw_count: int, rng: np.random.Generator) -> Parameters:
    """Return `draw_count` independent draws from the prior."""
    xi = np.array([draw_model(X, rng) for _ in range(draw_count)])
    spike, slab, variance = case.spike.scipy, case.slab.scipy, case.variance.scipy
    assert variance is not None
    if slab is None:
        slab_values = np.zeros(xi.shape)
        for row, is_included in zip(slab_values, xi, strict=True):
            row[is_included] = np.linalg.pinv(X[:, is_included]) @ rng.normal(0, G**0.5, case.n)
    else:
        slab_values = slab.rvs(xi.shape, rng)
    sigma2 = variance.rvs(draw_count, rng)
    beta = np.where(xi, slab_values, 0 if spike is None else spike.rvs(xi.shape, rng))
    return Parameters(xi, beta * sigma2[:, None] ** (case.scale_by_sigma / 2), sigma2)


def build_sampler(case: Case, X: np.ndarray, rng: np.random.Generator) -> tuple[Model, Tuning, int]:
    """Return the model, a random tuning and the capacity, with the padded shapes of a fit."""
    n, p = X.shape
    prior = jss.SpikeSlab(
        jss.SizePrior(compute_log_size_weights(p)),
        case.spike.numpyro,
        case.slab.numpyro,
        case.variance.numpyro,
        scale_by_sigma=case.scale_by_sigma,
    )
    is_constant = np.zeros(p, bool)
    design = design_builder.build_padded_design(X.T, np.zeros(n), n - 1, is_constant, case.dtype)
    partition = model_builder.ColumnPartition(p, np.zeros(0, int), np.arange(p))
    model = model_builder.build_model(design, prior, partition, row_count=n, rounding_error=0.0)
    if case.kernel_name == "sweep":
        model = sweep_builder.build_sweep_model(model)
    assert model.kernel.name == case.kernel_name
    capacity = min(design.p, 24)
    importance = rng.random(design.p) ** 4
    screened = bounded_jit(select_screened_set)(model, importance, capacity=capacity)
    assert (screened.proposal_cdf is not None) == (p > 100)
    parameters = {
        "log_base_rate": rng.normal(0, 0.5, design.p),
        "duration": 1.0,
        "pseudo_prior_location": rng.normal(0, 1, design.p),
        "sigma": 1.0,
        "freeze_probability": 0.0,
    }
    arrays = {name: np.asarray(value, case.dtype) for name, value in parameters.items()}
    return model, Tuning(screened, **arrays), capacity


def run_chains(
    model: Model, tuning: Tuning, capacity: int, initial: Parameters, y: np.ndarray, seed: int
) -> tuple[Parameters, np.ndarray]:
    """Run chains from `initial`. Return their last draws, and their time-averaged model sizes."""
    design, kernel, p = model.design, model.kernel, len(initial.xi)
    response = np.zeros_like(design.response)
    response[: len(y)] = y - y.mean()
    collapsed_kernel = kernel.collapsed_kernel if isinstance(kernel, SweepKernel) else kernel
    if isinstance(collapsed_kernel, CollapsedKernel) and collapsed_kernel.dense_component:
        response = collapsed_kernel.dense_component.whitening_matrix @ response
    active_indices = np.full(capacity, design.p, np.int32)
    active_indices[: initial.xi.sum()] = np.flatnonzero(initial.xi)
    beta = np.pad(initial.beta, (0, design.p + 1 - p)).astype(design.dtype)
    beta = beta[:-1] if kernel.stores_all_coefficients else beta[active_indices]
    seeds = np.random.SeedSequence(seed).generate_state(2 * CHAIN_COUNT).reshape(CHAIN_COUNT, 2)
    fields = active_indices, beta, np.asarray(initial.sigma2, design.dtype)
    chains = State(seeds, *(np.repeat(field[None], CHAIN_COUNT, 0) for field in fields))
    model = model._replace(design=replace(design, response=response))
    window = bounded_jit(advance_chains)(
        chains, model, tuning, np.int32(STEP_COUNT), max_length=STEP_COUNT
    )
    trace = jax.device_get(window.trace)

    draw = jax.tree.map(lambda x: x[:, STEP_COUNT - 1], trace.draw)
    is_slot = draw.active_indices[..., None] == np.arange(p)
    if kernel.has_continuous_spike:
        beta = draw.beta[:, :p]
    else:
        beta = (is_slot * draw.beta[..., None]).sum(1)
    mean_size = trace.statistics.inclusion_time.sum((1, 2)) / (STEP_COUNT * tuning.duration)
    return Parameters(is_slot.any(1), beta, draw.sigma2), mean_size


def compute_statistics(
    X: np.ndarray, y: np.ndarray, parameters: Parameters
) -> dict[str, np.ndarray]:
    """Return functions of the parameters and the data that have light tails under any slab."""
    xi, beta, sigma2 = parameters
    sigma, size = np.sqrt(sigma2)[..., None], xi.sum(-1)
    residual = (y - beta @ X.T) / sigma
    bounded_beta = np.tanh(beta / sigma)
    centered_y = y - y.mean(-1, keepdims=True)
    correlation = centered_y @ X / np.linalg.norm(centered_y, axis=-1, keepdims=True)
    return {
        "size": size,
        "size squared": size**2,
        "odd size": size % 2,
        "empty": size == 0,
        "first duplicate": xi[..., 0],
        "either duplicate": xi[..., :2].sum(-1),
        "dependent triple": xi[..., 2:5].sum(-1) ** 2,
        "rank deficient": xi[..., :2].all(-1) | xi[..., 2:5].all(-1) | (size >= len(X)),
        "log sigma": np.log(sigma[..., 0]),
        "log sigma squared": np.log(sigma[..., 0]) ** 2,
        "log rss": np.log(residual.var(-1)),
        "included correlation": (xi * correlation**2).sum(-1),
        "included sign": (xi * bounded_beta).sum(-1),
        "included magnitude": (xi * bounded_beta**2).sum(-1) - size / 4,
        "excluded magnitude": (~xi * np.abs(bounded_beta)).sum(-1) / (~xi).sum(-1),
        "sign agreement": (bounded_beta * correlation).sum(-1),
    }


def run_geweke_test(case: Case, replicate_count: int, seed: int = 0) -> GewekeResult:
    """Test one kernel on `replicate_count` simulated responses."""
    rng = np.random.default_rng(seed)
    X = make_design(case, rng)
    initial = draw_prior(case, X, replicate_count, rng)
    noise = np.sqrt(initial.sigma2)[:, None] * rng.normal(size=(replicate_count, case.n))
    ys = initial.beta @ X.T + noise
    with jax.enable_x64(case.dtype == "float64"):
        sampler = build_sampler(case, X, rng)
        runs = [
            run_chains(*sampler, Parameters(*parameters), y, rng.integers(2**62))
            for y, *parameters in zip(ys, *initial, strict=True)
        ]
    final, mean_size = jax.tree.map(lambda *arrays: np.stack(arrays), *runs)
    initial = Parameters(*(array[:, None] for array in initial))
    before, after = (compute_statistics(X, ys[:, None], x) for x in (initial, final))
    before["time-averaged size"], after["time-averaged size"] = before["size"], mean_size
    z_scores = {}
    for name in before:
        change = (after[name].astype(float) - before[name]).mean(1)
        assert np.isfinite(change).all(), name
        if change.any():
            z_scores[name] = change.mean() / stats.sem(change)
    return GewekeResult(z_scores, (final.xi != initial.xi).any(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {list(CASES)}")
    parser.add_argument("--replicates", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown_names := set(options.cases) - set(CASES):
        parser.error(f"CASE must be one of {list(CASES)}, got {sorted(unknown_names)}")
    failed_names = []
    for name in options.cases or CASES:
        result = run_geweke_test(CASES[name], options.replicates, options.seed)
        statistic, z_score = result.find_largest_z_score()
        if abs(z_score) > MAX_Z_SCORE:
            failed_names.append(name)
        print(
            f"{name:28} moved {result.moved_fraction:4.0%}  "
            f"largest z-score {z_score:+.1f} ({statistic})",
            flush=True,
        )
    if failed_names:
        raise SystemExit(f"FAILED: an absolute z-score exceeds {MAX_Z_SCORE} in {failed_names}")


if __name__ == "__main__":
    main()
