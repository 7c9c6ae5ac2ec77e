"""Random numbers for one step, sliced from a single buffer of random bits.

Each call to `jax.random` compiles its own copy of the generator, and on a CPU a dozen copies take
longer to compile than the rest of a kernel.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key, UInt32

Seed = UInt32[Array, "2"]  # the raw data of a Threefry key
Shape = tuple[int, ...]

# Each attempt is accepted with probability >= 0.97, so all fail about once in 10^9 draws.
GAMMA_ATTEMPT_COUNT = 6
GAMMA_UINT32_COUNT = 2 * GAMMA_ATTEMPT_COUNT + 1


class RandomStream:
    """A buffer of `uint32_count` random values, which draws consume while a function is traced.

    A uniform, exponential or normal variate consumes 1 value, a seed or key 2, and a gamma variate
    `GAMMA_UINT32_COUNT`. Variates have the floating-point type `dtype`.

    The read offset advances at trace time, so a `scan`, `while_loop` or `vmap` body that captured
    the stream would reuse the same values in every iteration. A draw therefore raises
    `RuntimeError` in any trace other than the one that created the stream.
    """

    def __init__(self, seed: Seed, uint32_count: int, dtype: DTypeLike) -> None:
        self._buffer = jax.random.bits(wrap_seed(seed), (uint32_count,), jnp.uint32)
        self._offset = 0
        self._trace_state = get_opaque_trace_state()
        self.dtype = dtype

    def draw_bits(self, shape: Shape = ()) -> UInt32[Array, "..."]:
        """Return the next unused values of the buffer."""
        if get_opaque_trace_state() != self._trace_state:
            raise RuntimeError(
                "A RandomStream must be drawn from in the trace that created it, got a draw of "
                f"shape {shape} in another trace. A scan, while_loop or vmap body would repeat the "
                "values. Draw them before the transformation, or pass draw_seed() into it and "
                "create a RandomStream there."
            )
        start, stop = self._offset, self._offset + math.prod(shape)
        if stop > len(self._buffer):
            raise RuntimeError(
                f"uint32_count must be at least {stop} for a draw of shape {shape}, "
                f"got {len(self._buffer)}."
            )
        self._offset = stop
        return lax.slice(self._buffer, (start,), (stop,)).reshape(shape)

    def draw_seed(self) -> Seed:
        """Return the seed of an independent stream."""
        return self.draw_bits((2,))

    def draw_key(self) -> Key[Array, ""]:
        """Return an independent JAX key."""
        return wrap_seed(self.draw_seed())

    def draw_uniform(self, shape: Shape = ()) -> Float[Array, "..."]:
        """Return uniform variates in the open interval (0, 1)."""
        bit_count = min(jnp.finfo(self.dtype).nmant, 32)
        integers = self.draw_bits(shape) >> (32 - bit_count)
        return (integers.astype(self.dtype) + 0.5) * 2.0**-bit_count

    def draw_exponential(self, shape: Shape = ()) -> Float[Array, "..."]:
        """Return exponential variates of mean 1."""
        return -jnp.log(self.draw_uniform(shape))

    def draw_normal(self, shape: Shape = ()) -> Float[Array, "..."]:
        """Return standard normal variates."""
        return math.sqrt(2) * lax.erf_inv(2 * self.draw_uniform(shape) - 1)

    def draw_gamma(
        self, concentration: Float[Array, "..."], shape: Shape = ()
    ) -> Float[Array, "..."]:
        """Return gamma variates of rate 1, by Marsaglia and Tsang's method with fixed attempts."""
        d = concentration + 2 / 3  # for Gamma(concentration + 1), which is then scaled down
        normal = self.draw_normal((GAMMA_ATTEMPT_COUNT, *shape))

        def run_attempt(previous: Array, variates: tuple[Array, Array]) -> tuple[Array, None]:
            normal, exponential = variates
            x = normal / jnp.sqrt(9 * d)
            increment = x * (3 + x * (3 + x))  # (1 + x)^3 - 1
            log_acceptance = normal**2 / 2 + d * (3 * jnp.log1p(x) - increment)
            return jnp.where((x > -1) & (-exponential < log_acceptance), increment, previous), None

        # Unrolled attempts fuse into one CPU kernel, which is three times slower for an array.
        accepted_increment, _ = lax.scan(
            run_attempt,
            jnp.zeros(jnp.broadcast_shapes(shape, jnp.shape(d)), jnp.result_type(d, normal)),
            (normal, self.draw_exponential(normal.shape)),
            unroll=not shape,
        )
        return d * (1 + accepted_increment) * jnp.exp(-self.draw_exponential(shape) / concentration)


def wrap_seed(seed: Seed) -> Key[Array, ""]:
    """Return the Threefry key whose raw data is `seed`."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def draw_seeds(key: Array, shape: Shape = ()) -> UInt32[Array, "... 2"]:
    """Return seeds of shape `(*shape, 2)` from a typed or raw JAX key of any implementation."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)
