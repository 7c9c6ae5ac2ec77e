"""`RandomStream` returns each value once, and raises an error where it would repeat values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jspikeslab.core.random_stream import RandomStream, wrap_seed

SEED = np.array([1, 2], np.uint32)
TRANSFORMATIONS = {
    "scan": lambda draw: lax.scan(lambda carry, _: (carry, draw()), None, length=3),
    "while_loop": lambda draw: lax.while_loop(lambda x: x < 3, lambda x: x + draw(), 0.0),
    "fori_loop": lambda draw: lax.fori_loop(0, 3, lambda _, x: x + draw(), 0.0),
    "vmap": lambda draw: jax.vmap(lambda x: x + draw())(jnp.zeros(3)),
    "jit": lambda draw: jax.jit(lambda: draw())(),
}


def test_draws_are_consecutive_slices_of_the_threefry_output():
    stream = RandomStream(SEED, 9, np.float32)
    actual = [stream.draw_bits((2, 3)).ravel(), stream.draw_seed(), stream.draw_bits()[None]]
    expected = jax.random.bits(wrap_seed(SEED), (9,), np.uint32)
    np.testing.assert_array_equal(np.concatenate(actual), expected)


def test_a_draw_beyond_the_buffer_raises():
    stream = RandomStream(SEED, 3, np.float32)
    stream.draw_seed()
    with pytest.raises(RuntimeError, match=r"uint32_count must be at least 4 .* got 3"):
        stream.draw_seed()


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_a_captured_stream_raises(transformation, is_traced):
    def draw_from_captured_stream(seed):
        return transformation(RandomStream(seed, 9, np.float32).draw_uniform)

    with pytest.raises(RuntimeError, match="in the trace that created it"):
        if is_traced:
            jax.eval_shape(draw_from_captured_stream, SEED)
        else:
            draw_from_captured_stream(SEED)


def test_a_loop_body_can_create_a_stream_from_a_carried_seed():
    def draw_value(seed, _):
        stream = RandomStream(seed, 3, np.float32)
        return stream.draw_seed(), stream.draw_uniform()

    seed, expected = SEED, []
    for _ in range(3):
        seed, value = draw_value(seed, None)
        expected.append(float(value))
    assert len(set(expected)) == 3
    np.testing.assert_array_equal(lax.scan(draw_value, SEED, length=3)[1], expected)
