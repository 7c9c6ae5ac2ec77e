"""Posterior draws of a multivariate regression under a normal-inverse-Wishart prior."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core.linalg import invert_cholesky
from ..core.random_stream import GAMMA_UINT32_COUNT, RandomStream


def count_whitener_uint32(dof: Float[np.ndarray | Array, "*batch size"]) -> int:
    """Return the number of random uint32 values that `draw_whitener` consumes."""
    return dof.size * (dof.shape[-1] + GAMMA_UINT32_COUNT)


def draw_whitener(
    stream: RandomStream,
    gram: Float[Array, "*batch size size"],
    dof: Float[np.ndarray | Array, "*batch size"],
) -> Float[Array, "*batch size size"]:
    """Draw the matrix that maps the variables to their standardised residuals on earlier ones.

    By Bartlett's decomposition, one Cholesky factor serves all the regressions.

    Args:
        stream: The source of `count_whitener_uint32(dof)` random values.
        gram: The cross-products of the variables plus those of the prior.
        dof: The posterior degrees of freedom of each residual precision. It is 0 for a variable
            that is conditioned on, whose row of the result is 0.
    """
    size = dof.shape[-1]
    inverse_factor = jnp.vectorize(
        lambda matrix: invert_cholesky(matrix, 0, jnp.ones(size, bool)), signature="(a,a)->(a,a)"
    )(gram)
    chi = jnp.sqrt(2 * stream.draw_gamma(jnp.maximum(dof, 1) / 2, dof.shape))
    diagonal = chi[..., None] * jnp.eye(size, dtype=chi.dtype)
    bartlett = jnp.tril(stream.draw_normal(gram.shape), -1) + diagonal
    return (dof > 0)[..., None] * bartlett @ inverse_factor
