"""Preset priors. Each is a function of `(n, p)`, so it can be passed directly to `fit`."""

from collections.abc import Callable

import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from scipy.special import betaincinv

from .core.tracing import get_array_namespace
from .core.validation import validate_integer
from .families.registry import get_family
from .priors.distributions import Multiscale
from .priors.models import BetaBernoulli, Complexity, IIDBernoulli, SizePrior
from .priors.spike_slab import SpikeSlab
from .priors.validation import check_hyperparameter, check_positive


def default(
    n: int, p: int, *, expected_size: float | None = None, family: str = "gaussian"
) -> SpikeSlab:
    """Return the default prior: a Dirac spike, a multiscale Cauchy slab and BetaBernoulli(1, p).

    The slab's scales range from 3 / sqrt(n), which is three standard errors of a coefficient, to 1.
    The variance prior is `Jeffreys()`, so the prior is invariant to the units of y.

    Args:
        expected_size: The prior mean of the number of selected variables; about 1 by default.
        family: With "binomial", StudentT(4) replaces Cauchy. That keeps the posterior proper, and
            its mean finite, when the classes are separable.

    Examples:
        >>> default(100, 200).model
        BetaBernoulli(200, 1, 200)
    """
    b = float(max(p, 1))
    if expected_size is not None:
        constraint = f"in (0, {p}), where {p} is the number of candidate variables"
        check_hyperparameter(
            "expected_size", expected_size, lambda x: (x > 0) & (x < p), constraint
        )
        b = p / expected_size - 1
    prior = SpikeSlab(BetaBernoulli(p, 1.0, b))
    slab = Multiscale(prior.slab, min(3 / max(n, 1) ** 0.5, 1.0))
    return get_family(family).apply_default_slab(
        prior.replace_parts(slab=slab, has_default_slab=True)
    )


def polygenic(n: int, p: int, *, max_size: int | None = None) -> SpikeSlab:
    """Return a prior for many small effects, which learns their scale and their number.

    The slab is StudentT(4) times a shared multiplier, which is log-uniform from half a standard
    error, 0.5 / sqrt(n), to 1. A model size t has a probability proportional to 1 / (t + 1).

    Args:
        max_size: The maximum number of selected variables; by default the smaller of n / 2 and
            10 sqrt(n). The cost of a step grows with its cube.

    Examples:
        >>> polygenic(100, 200).slab_scale.low
        0.05
    """
    if max_size is None:
        max_size = int(max(min(n / 2, 10 * n**0.5), 1))
    sizes = np.arange(p + 1)
    is_allowed = sizes <= validate_integer("max_size", max_size, 1)
    return SpikeSlab(
        SizePrior(np.where(is_allowed, -np.log1p(sizes), -np.inf)),
        slab=dist.StudentT(4.0, 0.0, 1.0),
        slab_scale=dist.LogUniform(0.5 / max(n, 1) ** 0.5, 1.0),
    )


def jiang_sun(n: int, p: int) -> SpikeSlab:
    """Return a prior that meets all of Jiang and Sun's Assumption 2.1.

    It has a Dirac spike, a Cauchy slab and the complexity prior. The assumption requires a proper
    variance prior; this inverse gamma one is close to `Jeffreys()` for any sigma above 1e-9.

    Examples:
        >>> jiang_sun(100, 200).model
        Complexity(200, 1, 1)
    """
    return SpikeSlab(Complexity(p, 1.0, 1.0), variance=dist.InverseGamma(0.01, 1e-20))


def narisetty_he(n: int, p: int, *, y_variance: float | None = None) -> SpikeSlab:
    """Return Narisetty and He's shrinking Gaussian spike and diffusing Gaussian slab.

    The variances are `1 / (10 n)` and `max(p**2.1 / (100 n), log n)`, both times sigma^2. The
    inclusion probability gives `P(size > max(10, log n)) = 0.1`, and is at most one half.

    Args:
        y_variance: The sample variance of y, which then multiplies both variances in place of
            sigma^2. In both cases, rescaling y changes no inclusion probability.

    Examples:
        >>> narisetty_he(100, 200).model
        IIDBernoulli(200, 0.03537)
    """

    variance_unit = 1.0 if y_variance is None else y_variance
    check_positive("y_variance", variance_unit)
    size = int(max(10, np.log(n)))
    prob = min(betaincinv(size + 1, p - size, 0.1), 0.5) if p > size else 0.5
    spike_variance, slab_variance = 1 / (10 * n), max(p**2.1 / (100 * n), np.log(n))
    return SpikeSlab(
        IIDBernoulli(p, prob),
        dist.Normal(0.0, (variance_unit * spike_variance) ** 0.5),
        dist.Normal(0.0, (variance_unit * slab_variance) ** 0.5),
        scale_by_sigma=y_variance is None,
    )


def castillo(n: int, p: int, *, c: float = 1.0, a: float = 1.0, scale: float = 1.0) -> SpikeSlab:
    """Return the prior of Castillo, Schmidt-Hieber and van der Vaart.

    It has a Dirac spike, a `Laplace(0, scale)` slab and the model prior `Complexity(p, c, a)`.

    Examples:
        >>> castillo(100, 200).model
        Complexity(200, 1, 1)
    """
    check_positive("scale", scale)
    return SpikeSlab(Complexity(p, c, a), dist.Delta(0.0), dist.Laplace(0.0, scale))


def george_mcculloch(
    n: int,
    p: int,
    *,
    se: ArrayLike | None = None,
    ratio: float = 10.0,
    c: float = 100.0,
    prob: float | None = None,
) -> SpikeSlab:
    """Return George and McCulloch's Gaussian spike and Gaussian slab.

    Their standard deviations are `se / ratio` and `c * se / ratio`.

    Args:
        se: The standard errors of the least-squares coefficients of the standardised columns, in
            the units of y; the prior is then not scaled by sigma. By default they are those of an
            orthogonal design, `sigma / sqrt(n)`.
        prob: The inclusion probability; by default one half, or `10 / p` if that is smaller.

    Examples:
        >>> george_mcculloch(100, 8).slab.scale.item()
        1.0
    """
    check_positive("ratio", ratio)
    check_hyperparameter("c", c, lambda x: x > 1, "> 1")
    standard_errors = n**-0.5 if se is None else se
    check_positive("se", standard_errors)
    xp = get_array_namespace(standard_errors, ratio)
    spike_std = xp.divide(standard_errors, ratio)  # a Series keeps its labels
    model = IIDBernoulli(p, 10 / max(p, 20) if prob is None else prob)
    return SpikeSlab(
        model,
        dist.Normal(0.0, spike_std),
        dist.Normal(0.0, c * spike_std),
        scale_by_sigma=se is None,
    )


def spike_slab_lasso(
    n: int, p: int, *, spike_rate: float | None = None, slab_rate: float = 1.0
) -> SpikeSlab:
    """Return Rockova and George's Laplace spike and Laplace slab, with BetaBernoulli(1, p).

    The spike's rate is by default `sqrt(n) * max(10, sqrt(p))`, at which the spikes of all p
    variables together have about the variance of two coefficients' standard errors.

    Examples:
        >>> float(spike_slab_lasso(100, 400).spike.scale)
        0.005
    """
    rate = (n * max(p, 100)) ** 0.5 if spike_rate is None else spike_rate
    check_positive("spike_rate", rate)
    check_positive("slab_rate", slab_rate)
    return SpikeSlab(
        BetaBernoulli(p, 1.0, max(p, 1)),
        dist.Laplace(0.0, 1 / rate),
        dist.Laplace(0.0, 1 / slab_rate),
    )


PRESETS: dict[str, Callable[..., SpikeSlab]] = {
    preset.__name__: preset
    for preset in (
        default,
        polygenic,
        narisetty_he,
        castillo,
        george_mcculloch,
        spike_slab_lasso,
        jiang_sun,
    )
}
