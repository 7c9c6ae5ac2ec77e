"""pyblip and millipede at their best settings. This module runs under --peer-python."""

import os

import numpy as np

from bench.processes import ACCELERATOR_ENVIRONMENT_VARIABLE

ITERATIONS_PER_EFFORT = 10
BURN_IN_FRACTION = 0.1
MAX_GRAM_COLUMNS = 6000
MIN_COLUMNS_FOR_SUBSETS = 5000
SUBSET_SIZE = 1024


def _get_iteration_counts(effort: float) -> tuple[int, int]:
    """Return the numbers of retained and of burn-in iterations."""
    draw_count = round(ITERATIONS_PER_EFFORT * effort)
    return draw_count, max(1, round(BURN_IN_FRACTION * draw_count))


def run_pyblip(
    X: np.ndarray, y: np.ndarray, s: float, family: str, effort: float, seed: int
) -> np.ndarray:
    """Run single-site Gibbs with p0 and tau2 fixed. Its slab is N(0, 1), not scaled by sigma."""
    from pyblip.linear import LinearSpikeSlab

    np.random.seed(seed)
    fixed_hyperparameters = {
        "p0": 1 - s / X.shape[1],
        "update_p0": False,
        "tau2": 1.0,
        "update_tau2": False,
    }
    # Shape -1/2 is Jeffreys' prior less the degree of freedom used by centring.
    model = LinearSpikeSlab(X, y, sigma2_a0=-0.5, sigma2_b0=0.0, **fixed_hyperparameters)
    draw_count, burn_in_count = _get_iteration_counts(effort)
    model.sample(N=draw_count, burn=burn_in_count)
    return np.count_nonzero(model.betas, axis=0) / draw_count


def run_millipede(
    X: np.ndarray, y: np.ndarray, s: float, family: str, effort: float, seed: int
) -> np.ndarray:
    """Run weighted tempered Gibbs through the sampler classes, which avoid data frame overhead."""
    import torch
    from millipede import CountLikelihoodSampler, NormalLikelihoodSampler

    p = X.shape[1]
    device = (
        "cuda"
        if ACCELERATOR_ENVIRONMENT_VARIABLE in os.environ and torch.cuda.is_available()
        else "cpu"
    )
    data = torch.from_numpy(X).to(device), torch.from_numpy(y).to(device)
    subset_size = SUBSET_SIZE if p >= MIN_COLUMNS_FOR_SUBSETS else None
    shared_options = {
        "S": float(s),
        "tau": 1.0,
        "subset_size": subset_size,
        "verbose_constructor": False,
    }
    if family == "binomial":
        sampler = CountLikelihoodSampler(*data, TC=torch.ones_like(data[1]), **shared_options)
    elif family == "negative_binomial":
        sampler = CountLikelihoodSampler(*data, psi0=0.0, **shared_options)
    else:
        sampler = NormalLikelihoodSampler(
            *data, precompute_XX=p <= MAX_GRAM_COLUMNS, **shared_options
        )
        sampler.N_nu0 -= 1  # its intercept is proper, and so costs no degree of freedom
    draw_count, burn_in_count = _get_iteration_counts(effort)
    weighted_pip_sum, total_weight = torch.zeros(p, dtype=torch.float64, device=device), 0.0
    with torch.inference_mode():
        for is_after_burn_in, sample in sampler.mcmc_chain(
            T=draw_count, T_burnin=burn_in_count, seed=seed
        ):
            if is_after_burn_in:
                weighted_pip_sum.add_(sample.pip, alpha=float(sample.weight))
                total_weight += float(sample.weight)
    return weighted_pip_sum.cpu().numpy() / total_weight


SAMPLERS = {"pyblip": run_pyblip, "millipede": run_millipede}
