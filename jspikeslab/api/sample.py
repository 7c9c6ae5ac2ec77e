"""A pure sampler with fixed shapes, for use under `jit`, `vmap`, `scan` and `shard_map`."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from ..core.array_types import AnyArray
from ..core.compilation import bounded_jit
from ..core.pytrees import STATIC, register_pytree
from ..core.random_stream import draw_seeds
from ..core.tracing import is_traced
from ..core.validation import validate_choice, validate_integer
from ..data.row_inputs import RowInputs
from ..data.standardization import Standardization, to_user_units
from ..families.registry import get_family
from ..inference import loop
from ..inference.status import Status
from ..inference.update import is_overflow
from ..kernels.model_builder import PriorLike
from ..kernels.protocol import Model
from .traced import build_traced_model


@register_pytree
@dataclass(frozen=True)
class Samples:
    """The estimates and draws that `sample` returns, in the units of the data.

    It is a pytree whose leaves are JAX arrays; `kernel` and `dense` are static. Under `jax.vmap` or
    `jax.lax.scan`, each array has leading batch axes in addition to the shape given here. The
    axis `chain` has length `num_chains`, `draw` has length `num_samples`, and `capacity` has length
    `min(max_size, p)`. The draws are unweighted, and exclude the warm-up.

    Attributes:
        pip: The posterior inclusion probability of each variable, with shape (p,). It is
            Rao-Blackwellised, so it has a lower variance than the mean of `draws("xi")`.
        pip_mcse: The Monte Carlo standard errors of `pip`, with shape (p,). With fewer than 16
            chains they compare segments of a chain, and so can miss a chain that does not mix.
        coef: The model-averaged posterior mean coefficients, with shape (p,).
        intercept: The posterior mean intercept, a scalar.
        sigma: The posterior mean of the noise standard deviation, a scalar.
        overflow: A boolean scalar: whether a model reached `max_size`, which truncates the
            posterior. The estimates, `values` and `sigma2` are then NaN: increase `max_size` and
            sample again. Outside a JAX transformation, `sample` raises ValueError instead.
        members: The indices of the included columns in each draw, unordered and padded with p,
            with shape (chain, draw, capacity).
        values: The coefficients of the columns in `members`, with the same shape and 0 as padding.
            If `dense`, the coefficients of all columns, with shape (chain, draw, p).
        sigma2: The draws of the noise variance, with shape (chain, draw).
        extras: The draws of any further parameters by name, such as "slab_scale", with shape
            (chain, draw).
        kernel: The name of the algorithm that ran.
        dense: Whether the spike is continuous, so that excluded variables have non-zero
            coefficients too.
    """

    pip: Float[Array, "*batch p"]
    pip_mcse: Float[Array, "*batch p"]
    coef: Float[Array, "*batch p"]
    intercept: Float[Array, "*batch"]
    sigma: Float[Array, "*batch"]
    overflow: Bool[Array, "*batch"]
    members: Int[Array, "*batch chain draw capacity"]
    values: Float[Array, "*batch chain draw coefficient"]
    sigma2: Float[Array, "*batch chain draw"]
    extras: dict[str, Float[Array, "..."]]
    kernel: str = field(metadata=STATIC)
    dense: bool = field(metadata=STATIC)

    def draws(self, site: str) -> Array:
        """Return the unweighted draws of one site as a dense array.

        Args:
            site: "xi" (boolean inclusion indicators) or "beta", with shape (..., chain, draw, p);
                or "sigma2" or a key of `extras`, with shape (..., chain, draw).
        """
        scalars = {"sigma2": self.sigma2, **self.extras}
        if validate_choice("site", site, ("xi", "beta", *scalars)) in scalars:
            return scalars[site]
        if site == "beta" and self.dense:
            return self.values
        values = self.values if site == "beta" else jnp.ones(self.members.shape, bool)
        scatter = partial(scatter_to_columns, self.pip.shape[-1])
        return jnp.vectorize(scatter, signature="(k),(k)->(p)")(self.members, values)


def scatter_to_columns(
    p: int, active_indices: Int[Array, " capacity"], values: Shaped[Array, " capacity"]
) -> Shaped[Array, " p"]:
    """Return a vector with `values` at `active_indices` and 0 elsewhere. Padding is ignored."""
    return jnp.zeros(p, values.dtype).at[active_indices].set(values, mode="drop")


def sample(
    key: PRNGKeyArray,
    X: AnyArray,
    y: AnyArray,
    prior: PriorLike = None,
    *,
    num_warmup: int = 200,
    num_samples: int = 1000,
    max_size: int = 32,
    num_chains: int = 1,
    family: str = "gaussian",
    always: object = None,
    offset: object = None,
    trials: object = None,
    censored: object = None,
    clusters: object = None,
) -> Samples:
    """Sample the posterior for a fixed number of steps, in JAX's current precision.

    `key`, `X`, `y`, `offset`, `trials`, `censored` and the hyperparameters of `prior` may be
    traced; the other arguments must be static. Traced values cannot be validated, so a NaN in `X`,
    `y` or `prior` gives NaN results.

    Args:
        key: A JAX random key.
        X: The covariates, with shape (n, p) and no missing values: an array or a data frame.
        y: The response, with shape (n,) and no missing values.
        prior: A `SpikeSlab`, a function of `(n, p)` that returns one, or None for the default.
        num_warmup: The number of warm-up steps per chain.
        num_samples: The number of draws per chain.
        max_size: The maximum number of variables in a model, including the `always` columns.
        num_chains: The number of chains, which are vectorised and adapted jointly.
        family: A family of `fit`.
        always: Indices or names of the columns that are in every model, or a mask of them.
        offset: As for `fit`.
        trials: As for `fit`.
        censored: As for `fit`.
        clusters: As for `fit`. The result has the draws of "cluster_sd", but not of the effects.

    Returns:
        The estimates and the draws.

    Raises:
        ValueError: If a model reaches `max_size`. Under a JAX transformation, `overflow` is true
            and the estimates are NaN instead.

    Examples:
        >>> run = jax.jit(lambda key, y: sample(key, X, y, num_warmup=50, num_samples=100))
        >>> result = run(jax.random.key(0), y)  # y = 2 x0 - x1 + noise
        >>> jnp.round(result.coef[:2]).tolist(), bool(result.overflow)
        ([2.0, -1.0], False)
    """
    num_warmup = validate_integer("num_warmup", num_warmup, 0)
    num_samples = validate_integer("num_samples", num_samples, 1)
    num_chains = validate_integer("num_chains", num_chains, 1)
    row_inputs = RowInputs(offset, trials, censored, clusters)
    with jax.default_matmul_precision("highest"):
        model, forced_indices, standardization = build_traced_model(
            X, y, prior, get_family(family, row_inputs.to_dict()), always, row_inputs
        )
    max_size = validate_integer("max_size", max_size, max(len(forced_indices), 1))
    p = model.design.p
    samples = _sample_model(
        key,
        model,
        loop.pad_forced_indices(forced_indices, min(max_size, p), p),
        standardization,
        num_chains=num_chains,
        num_warmup=num_warmup,
        num_samples=num_samples,
    )
    if not is_traced(samples) and samples.overflow:
        raise ValueError(
            f"A model reached max_size={max_size}, so the posterior would be truncated at that "
            f"size. Pass max_size={min(2 * max_size, p)}, or use jspikeslab.fit, which has no "
            "size limit."
        )
    return samples


@partial(bounded_jit, profile="sampling")
def _sample_model(
    key: PRNGKeyArray,
    model: Model,
    forced_indices: Int[Array, " capacity"],
    standardization: Standardization,
    *,
    num_chains: int,
    num_warmup: int,
    num_samples: int,
) -> Samples:
    seeds = draw_seeds(key, (num_chains,))
    state, problem = loop.run_fixed_schedule(model, seeds, forced_indices, num_warmup, num_samples)
    overflow = is_overflow(model, len(forced_indices), state.max_size.max())
    state = state._replace(status=jnp.where(overflow, jnp.int32(Status.OVERFLOW), state.status))
    estimates = loop.finalize(state, problem)
    has_continuous_spike = model.kernel.has_continuous_spike
    draws = jax.tree.map(lambda leaf: leaf[:, :num_samples], estimates.draws)
    coef, intercept = to_user_units(standardization, estimates.coef, estimates.intercept)
    indices = None if has_continuous_spike else draws.active_indices
    values, _ = to_user_units(standardization, draws.beta, jnp.zeros(()), indices)
    # A failed run leaves part of the draw buffer unwritten, so propagate its NaN to all draws.
    extras = {name: x for name, x in draws.extras.items() if x.shape == draws.sigma2.shape}
    values, sigma2, extras = jax.tree.map(
        lambda x: x + 0 * estimates.sigma, (values, draws.sigma2, extras)
    )
    return Samples(
        pip=estimates.pip,
        pip_mcse=estimates.pip_mcse,
        coef=coef,
        intercept=intercept,
        sigma=estimates.sigma,
        overflow=overflow,
        members=draws.active_indices,
        values=values,
        sigma2=sigma2,
        extras=extras,
        kernel=model.kernel.name,
        dense=has_continuous_spike,
    )
