"""The sampler as a NumPyro kernel, and as one Gibbs block of a larger NumPyro model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32
from numpy.typing import ArrayLike
from numpyro.infer.mcmc import MCMCKernel

from .. import presets
from ..adaptation.screened_set import attach_gram
from ..api import traced
from ..api.sample import scatter_to_columns
from ..api.traced import TracedModel
from ..core.array_types import AnyArray
from ..core.compilation import bounded_jit
from ..core.control_flow import select_tree
from ..core.indexing import gather_with_fill
from ..core.random_stream import draw_seeds, wrap_seed
from ..core.tracing import is_traced
from ..core.validation import validate_integer
from ..data.dataset import prepare_dataset
from ..data.standardization import Standardization, to_user_units
from ..execution.model_batch import take_rows
from ..execution.settings import INITIAL_CAPACITY
from ..families.augmentation import Draw
from ..families.registry import get_family
from ..inference import loop
from ..inference.loop import InferenceState
from ..inference.update import is_overflow
from ..kernels import chain, model_builder
from ..kernels.model_builder import PriorLike
from ..kernels.protocol import Model
from ..kernels.state import State, Tuning
from ..priors.distributions import GPrior, Jeffreys
from ..priors.spike_slab import SpikeSlab

PILOT_STEPS = 64
PILOT_CHAINS = 4
MAX_PILOT_OCCUPANCY = 0.6  # the fraction of the capacity that the pilot's largest model may use
TRACED_DATA_CAPACITY = 64  # with traced data, the pilot run cannot determine the capacity
DEPENDENT_PRIOR_CAPACITY = 40  # the minimum if the prior varies, which the pilot run does not see
_CONTINUOUS_SITES = ("beta", "sigma2", "intercept")
Sites = dict[str, Array]
_step_chain = bounded_jit(chain.step, profile="sampling")


class GibbsState(NamedTuple):
    """The state of `SpikeSlabGibbs`. Vectorised chains add a leading axis, except to `tuning`.

    Attributes:
        z: The current draw of each site, in the units of the data.
        overflow: Whether a model has reached the capacity. `MCMC` can collect it as an extra field.
        chain: The state of the Markov chain.
        tuning: The kernel parameters from the pilot run.
        rng_key: The key for the next step, which `MCMC` replaces when it resumes from a state.
    """

    z: Sites
    overflow: Bool[Array, "*chain"]
    chain: State
    tuning: Tuning
    rng_key: Array


class SpikeSlabGibbs(MCMCKernel):
    """A NumPyro kernel with unweighted draws of the sites `xi`, `beta`, `sigma2` and `intercept`.

    A further parameter, such as `slab_scale`, is a site too.
    Run it as `MCMC(SpikeSlabGibbs(prior), ...).run(key, X, y)`. A short pilot run tunes the kernel
    and selects `max_size`. There is no further adaptation, so every step leaves the posterior
    invariant, including those of NumPyro's warm-up.

    Args:
        prior: A `SpikeSlab`, a function of `(n, p)` that returns one, or None for the default.
        max_size: The maximum number of variables in a model. Once a chain reaches it, its `beta`,
            `sigma2` and `intercept` are NaN: increase `max_size` and run it again.
        family: A family of `fit`.
        always: Indices or names of the columns that are in every model, or a mask of them.

    Examples:
        >>> from numpyro.infer import MCMC
        >>> mcmc = MCMC(SpikeSlabGibbs(), num_warmup=20, num_samples=100, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), X, y)  # y = 2 x0 - x1 + noise
        >>> mcmc.get_samples()["beta"].mean(0)[:2].round().tolist()
        [2.0, -1.0]
    """

    def __init__(
        self,
        prior: PriorLike = None,
        *,
        max_size: int | None = None,
        family: str = "gaussian",
        always: object = None,
    ) -> None:
        self._prior, self._family, self._always = prior, get_family(family), always
        self._max_size = None if max_size is None else validate_integer("max_size", max_size, 1)

    @property
    def sample_field(self) -> str:
        """The field of `GibbsState` that `MCMC` collects as draws."""
        return "z"

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: object,
        model_args: Sequence[AnyArray],
        model_kwargs: Mapping[str, AnyArray],
    ) -> GibbsState:
        """Run the pilot on the X and y in `model_args`, and start one chain per key."""
        if init_params is not None:
            raise ValueError(
                "init_params must be None, because SpikeSlabGibbs selects its own initial states, "
                f"got a {type(init_params).__name__}. Omit init_params."
            )
        model, forced_indices, _ = self._build_model(*model_args, **model_kwargs)
        pilot = _run_pilot(model, forced_indices, self._max_size)
        # The Gram matrix is excluded from the state, which may be reused with other data.
        screened = pilot.tuning.screened._replace(columns=None, gram=None)
        init_chain = _init_chain
        is_typed_key = jnp.issubdtype(rng_key.dtype, jax.dtypes.prng_key)
        if rng_key.ndim > (0 if is_typed_key else 1):
            init_chain = jax.vmap(init_chain, (0, None, None))
        z, state = init_chain(rng_key, model, pilot.chains)
        overflow = jnp.full(state.sigma2.shape, pilot.modes.required_capacity > 0)
        return GibbsState(z, overflow, state, pilot.tuning._replace(screened=screened), rng_key)

    def sample(
        self,
        state: GibbsState,
        model_args: Sequence[AnyArray],
        model_kwargs: Mapping[str, AnyArray],
    ) -> GibbsState:
        """Advance each chain by one step."""
        model, _, standardization = self._build_model(*model_args, **model_kwargs)
        with jax.default_matmul_precision("highest"):
            tuning = state.tuning._replace(screened=attach_gram(model, state.tuning.screened))

        def advance_chain(
            key: PRNGKeyArray, chain_state: State, overflow: Bool[Array, ""]
        ) -> tuple[Sites, Bool[Array, ""], State, PRNGKeyArray]:
            next_key, step_key = jax.random.split(key)
            chain_state = chain_state._replace(seed=draw_seeds(step_key))
            chain_state, info, _ = _step_chain(chain_state, model, tuning)
            capacity = len(chain_state.active_indices)
            overflow |= is_overflow(model, capacity, info.statistics.max_model_size)
            sites = _build_sites(info.draw, chain_state.seed, model, standardization)
            masked = {name: jnp.where(overflow, jnp.nan, sites[name]) for name in _CONTINUOUS_SITES}
            return sites | masked, overflow, chain_state, next_key

        step = jax.vmap(advance_chain) if state.overflow.ndim else advance_chain
        z, overflow, chain_state, rng_key = step(state.rng_key, state.chain, state.overflow)
        return GibbsState(z, overflow, chain_state, state.tuning, rng_key)

    def model(self, X: ArrayLike, y: ArrayLike) -> None:
        """Declare the likelihood of y as a NumPyro model, which `arviz.from_numpyro` evaluates.

        The other sites have flat priors, and are placeholders for the substituted draws.
        """
        dataset = prepare_dataset(X, y, family=self._family)
        real, positive = dist.constraints.real, dist.constraints.positive
        beta = numpyro.sample("beta", dist.ImproperUniform(real, (), (dataset.p,)))
        intercept = numpyro.sample("intercept", dist.ImproperUniform(real, (), ()))
        sigma2 = numpyro.sample("sigma2", dist.ImproperUniform(positive, (), ()))
        mean = intercept + jnp.matmul(dataset.X, beta, precision="highest")
        parameters = {
            name: numpyro.sample(name, dist.ImproperUniform(positive, (), ()))
            for name in self._family.parameter_names
        }
        numpyro.sample(
            "y", self._family.bind(parameters).build_distribution(mean, sigma2), obs=dataset.y
        )

    def _build_model(self, X: AnyArray, y: AnyArray) -> TracedModel:
        with jax.default_matmul_precision("highest"):
            return traced.build_traced_model(X, y, self._prior, self._family, self._always)


@bounded_jit
def _init_chain(key: PRNGKeyArray, model: Model, pilot_chains: State) -> tuple[Sites, State]:
    """Return placeholder sites, and the final state of a randomly selected pilot chain.

    The mode search has distributed the pilot chains over the posterior modes.
    """
    state = take_rows(pilot_chains, jax.random.randint(key, (), 0, PILOT_CHAINS))
    p = model.design.p
    zero = jnp.zeros_like(state.sigma2)
    sites = {"xi": jnp.zeros(p, jnp.int32), "beta": jnp.zeros(p, zero.dtype)}
    sites |= {"sigma2": state.sigma2, "intercept": zero}
    return sites | chain.get_extras(state, model), state


def _build_sites(
    draw: Draw, seed: UInt32[Array, " 2"], model: Model, standardization: Standardization
) -> Sites:
    """Convert `draw` to the units of the data. Sample the intercept if it was integrated out."""
    (xi, beta), intercept = _densify_draw(draw, model), draw.intercept
    if intercept is None:
        normal = jax.random.normal(jax.random.fold_in(wrap_seed(seed), 1), dtype=beta.dtype)
        intercept = normal * jnp.sqrt(draw.sigma2 / standardization.total_weight)
    with jax.default_matmul_precision("highest"):
        beta, intercept = to_user_units(standardization, beta, intercept)
    return {"xi": xi, "beta": beta, "sigma2": draw.sigma2, "intercept": intercept, **draw.extras}


def _densify_draw(draw: Draw, model: Model) -> tuple[Int[Array, " p"], Float[Array, " p"]]:
    """Return the inclusion indicators and the coefficients of all p columns."""
    p, indices = model.design.p, draw.active_indices
    beta = (
        draw.beta
        if model.kernel.has_continuous_spike
        else scatter_to_columns(p, indices, draw.beta)
    )
    return scatter_to_columns(p, indices, jnp.ones_like(indices)), beta


@partial(bounded_jit, profile="sampling")
def _run_warmup(model: Model, forced_indices: Int[Array, " capacity"]) -> InferenceState:
    seeds = np.random.SeedSequence(0).generate_state(2 * PILOT_CHAINS).reshape(-1, 2)
    return loop.run_fixed_schedule(model, jnp.asarray(seeds), forced_indices, PILOT_STEPS, 0)[0]


def _run_pilot(
    model: Model,
    forced_indices: np.ndarray,
    max_size: int | None,
    min_capacity: int = INITIAL_CAPACITY,
) -> InferenceState:
    """Return the state after a warm-up with fixed seeds.

    If `max_size` is None and `model` is concrete, the capacity doubles until it is sufficient.
    """
    forced_count, p = len(forced_indices), model.design.p
    if max_size is not None:
        validate_integer("max_size", max_size, forced_count)
    free_capacity = TRACED_DATA_CAPACITY if is_traced(model) else min_capacity
    capacity = max_size or forced_count + free_capacity
    with jax.core.eval_context() if not is_traced(model) else nullcontext():
        while True:
            pilot = _run_warmup(model, loop.pad_forced_indices(forced_indices, min(capacity, p), p))
            if max_size is not None or is_traced(pilot):
                return pilot
            free_count = np.max(pilot.max_size) - forced_count
            if not is_overflow(model, capacity, forced_count + free_count / MAX_PILOT_OCCUPANCY):
                return pilot
            capacity *= 2


def gibbs_block(
    prior: SpikeSlab | Callable[[Sites], SpikeSlab],
    X: object,
    y: object,
    offset: Callable[[Sites], Array] | None = None,
    *,
    max_size: int | None = None,
) -> Callable[..., Sites]:
    """Return a `gibbs_fn` for `numpyro.infer.HMCGibbs` that updates one `SpikeSlab` site.

    The model must have `y ~ Normal(offset + X @ beta, sqrt(sigma2))`, where
    `xi, beta, sigma2 = prior.unpack(numpyro.sample(site, prior))`, and nothing else in it may
    depend on that site.

    Args:
        prior: The distribution of the site, or a function from a dict of the other sites' values to
            that distribution. It must be proper, without a `GPrior` slab or a `slab_scale`.
        X: The covariates, with shape (n, p) and no missing values. They are neither centred nor
            scaled: standardise them first, and put any intercept in `offset`.
        y: The response, with shape (n,) and no missing values.
        offset: A function from a dict of the other sites' values to the rest of the mean of y;
            by default that is 0.
        max_size: The maximum number of variables in a model. A draw that reaches it is NaN. By
            default a pilot run selects it. If `prior` is a function, the pilot uses the default
            prior and selects at least 40.
    """
    is_dependent = _is_function_of_sites(prior)
    fixed_prior = None if is_dependent else _validate_site_prior(prior)
    dataset = prepare_dataset(X, y)
    traced.check_no_missing_values(dataset)
    n, p, response = dataset.n, dataset.p, dataset.y
    design = traced.build_raw_design(
        dataset.X.T, response - response.mean(), n, np.asarray(dataset.X.any(axis=0))
    )

    def build_model(site_prior: SpikeSlab) -> Model:
        resolved_prior, partition = model_builder.resolve_prior(
            site_prior, n, dataset.constant, dataset.always, get_family("gaussian"), dataset.schema
        )
        eps = float(np.finfo(design.dtype).eps)
        # A Gaussian spike is not integrated out, because each offset would require a new whitening.
        return model_builder.build_model(
            design, resolved_prior, partition, row_count=n, rounding_error=eps, whiten=False
        )

    # A tuning affects only the mixing rate, so that of one prior is valid for any other.
    pilot_model = build_model(presets.default(n, p) if fixed_prior is None else fixed_prior)
    max_size = None if max_size is None else validate_integer("max_size", max_size, 1)
    min_capacity = DEPENDENT_PRIOR_CAPACITY if is_dependent else INITIAL_CAPACITY
    pilot = _run_pilot(pilot_model, dataset.always, max_size, min_capacity)
    pilot_state = jax.tree.map(lambda leaf: leaf[0], pilot.chains)
    capacity = len(pilot_state.active_indices)

    def gibbs_fn(rng_key: PRNGKeyArray, gibbs_sites: Sites, hmc_sites: Sites) -> Sites:
        if len(gibbs_sites) != 1:
            raise ValueError(f"gibbs_sites must have exactly one site, got {list(gibbs_sites)}.")
        [(site, value)] = gibbs_sites.items()
        model, fallback_state = pilot_model, pilot_state
        if is_dependent:
            model = build_model(_validate_site_prior(prior(hmc_sites)))
            fallback_state = chain.init(model, jnp.full(capacity, p, jnp.int32))
        xi, beta, sigma2 = SpikeSlab.unpack(value)
        indices = jnp.flatnonzero(xi, size=capacity, fill_value=p).astype(jnp.int32)
        stored_beta = (
            beta if model.kernel.stores_all_coefficients else gather_with_fill(beta, indices)
        )
        state = State(draw_seeds(rng_key), indices, stored_beta, sigma2)
        # Only the initial value, which is a draw of the prior, can exceed the capacity.
        is_usable = (xi.sum() <= capacity) & ~is_overflow(model, capacity, xi.sum()) & (sigma2 > 0)
        state = select_tree(is_usable, state, fallback_state._replace(seed=state.seed))
        partial_residual = response if offset is None else response - offset(hmc_sites)
        conditional_design = replace(design, response=partial_residual.astype(design.dtype))
        _, info, _ = _step_chain(state, model._replace(design=conditional_design), pilot.tuning)
        value = SpikeSlab.pack(*_densify_draw(info.draw, model), info.draw.sigma2)
        model_size = jnp.maximum(info.statistics.max_model_size, pilot.modes.required_capacity)
        overflow = is_overflow(model, capacity, model_size)
        return {site: jnp.where(overflow, jnp.nan, value)}

    return gibbs_fn


def _is_function_of_sites(prior: object) -> bool:
    """Return whether `prior` is a function that accepts one argument, which a preset does not."""
    if isinstance(prior, dist.Distribution) or not callable(prior):
        return False
    try:
        inspect.signature(prior).bind({})
    except TypeError:
        return False
    return True


def _validate_site_prior(prior: object) -> SpikeSlab:
    if not isinstance(prior, SpikeSlab):
        raise TypeError(
            "prior must be the SpikeSlab of the model's site, or a function of the other sites "
            f"that returns it, got {prior!r}."
        )
    if isinstance(prior.variance, Jeffreys) or isinstance(prior.slab, GPrior):
        raise ValueError(
            "prior must contain neither Jeffreys() nor GPrior, which cannot be sampled, because "
            f"HMCGibbs starts from a draw of the prior, got {prior!r}. Use a proper variance "
            "prior, such as InverseGamma(2.0, 1.0), and another slab."
        )
    if prior.slab_scale is not None:
        raise ValueError(
            f"prior must have slab_scale=None, got {prior!r}. Sample the multiplier as another "
            "site, and pass a function that builds the prior from the sites."
        )
    return prior
