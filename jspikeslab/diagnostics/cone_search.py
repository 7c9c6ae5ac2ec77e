"""Upper bounds on MREV: projected gradient descent with Optax, refined by exact solves."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ..core.compilation import bounded_jit
from .bracket import EIGENVALUE_TOLERANCE
from .cone import ConeProblem, restrict_to_hyperplanes
from .operation_budget import CALL_COST, OperationBudget, estimate_eigh_cost, estimate_product_cost

START_COUNT, RETAINED_COUNT = 16, 4
STEPS_PER_ROUND = 200  # after each round, all but the best RETAINED_COUNT vectors are replaced
MAX_ROUNDS = 12
MOMENTUM = 0.9
NEWTON_STEPS = 8
PERTURBATION_SCALE = 0.15  # the noise standard deviation, relative to an entry of the head
REFINEMENT_STEPS = 8

# The current vectors, the previous vectors and the optimiser state.
_DescentState = tuple[Float[Array, "k p"], Float[Array, "k p"], PyTree]


def search_cone(problem: ConeProblem, budget: OperationBudget) -> None:
    """Run rounds of descent from the witness and from random vectors, and refine the best."""
    if problem.is_tight or not budget.try_charge(5 * problem.columns.n * problem.columns.count):
        return
    pool = problem.columns.select_search_pool(problem.find_head_indices(problem.witness))
    n, p = problem.columns.n, len(pool)
    step_cost = 2 * estimate_product_cost(START_COUNT, n, p) + 40 * START_COUNT * p + 10 * CALL_COST
    if not budget.try_charge(STEPS_PER_ROUND * step_cost + estimate_product_cost(n, p, min(n, p))):
        return
    Z = problem.columns.take(pool)
    step_size = 1 / np.linalg.eigvalsh(Z @ Z.T if n < p else Z.T @ Z)[-1]
    design, rng = jnp.asarray(Z, jnp.float32), np.random.default_rng(0)
    vectors = _generate_starts(problem.witness[None, pool], problem.t, rng)
    for _ in range(MAX_ROUNDS):
        starts = jnp.asarray(vectors, jnp.float32)
        minimizers = _run_projected_descent(design, starts, problem.alpha, step_size, t=problem.t)
        vectors = np.asarray(minimizers, np.float64)
        vectors = vectors[np.argsort(np.square(vectors @ Z.T).sum(axis=1))]
        _refine_on_face(problem, pool, vectors[0], budget.allocate_fraction(0.25))
        if problem.is_tight or not budget.try_charge(STEPS_PER_ROUND * step_cost):
            return
        vectors = _generate_starts(vectors[:RETAINED_COUNT], problem.t, rng)


def _generate_starts(retained: np.ndarray, t: int, rng: np.random.Generator) -> np.ndarray:
    """Return `START_COUNT` rows: `retained`, a perturbed copy of each, and random vectors."""
    noise = rng.normal(size=(START_COUNT - len(retained), retained.shape[1]))
    noise[: len(retained)] = retained + PERTURBATION_SCALE / np.sqrt(t) * noise[: len(retained)]
    return np.concatenate([retained, noise])


@partial(bounded_jit, profile="xla")
def _run_projected_descent(
    Z: Float[Array, "n p"], starts: Float[Array, "k p"], alpha: float, step_size: float, *, t: int
) -> Float[Array, "k p"]:
    import optax

    # Optax's momentum would accumulate the gradient component that the projection removes.
    optimizer = optax.sgd(jnp.float32(step_size))
    project_vectors = jax.vmap(lambda vector: _project_onto_cone(vector, jnp.float32(alpha), t))

    def step(_: Int[Array, ""], state: _DescentState) -> _DescentState:
        vectors, previous, optimizer_state = state
        lookahead = vectors + MOMENTUM * (vectors - previous)
        images = jnp.matmul(lookahead, Z.T, precision="highest")
        objectives = jnp.square(images).sum(axis=1, keepdims=True)
        gradients = jnp.matmul(images, Z, precision="highest") - objectives * lookahead
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return project_vectors(optax.apply_updates(lookahead, updates)), vectors, optimizer_state

    starts = project_vectors(starts)
    return jax.lax.fori_loop(0, STEPS_PER_ROUND, step, (starts, starts, optimizer.init(starts)))[0]


def _project_onto_cone(
    vector: Float[Array, " p"], alpha: Float[Array, ""], t: int
) -> Float[Array, " p"]:
    """Return the nearest unit vector in the cone: increase the head and soft-threshold the tail."""
    magnitudes = jnp.abs(vector)
    head, head_indices = jax.lax.top_k(magnitudes, t)
    tail = magnitudes.at[head_indices].set(0)

    def run_newton_step(_: Int[Array, ""], threshold: Float[Array, ""]) -> Float[Array, ""]:
        is_active = tail > threshold
        violation = jnp.where(is_active, tail, 0).sum() - alpha * head.sum()
        return jnp.maximum(violation / (is_active.sum() + alpha**2 * t), 0)

    threshold = jax.lax.fori_loop(0, NEWTON_STEPS, run_newton_step, jnp.zeros((), magnitudes.dtype))
    projection = jnp.sign(vector) * (
        jnp.maximum(tail - threshold, 0).at[head_indices].set(head + alpha * threshold)
    )
    return projection / jnp.linalg.norm(projection)


def _refine_on_face(
    problem: ConeProblem, pool: np.ndarray, vector: np.ndarray, budget: OperationBudget
) -> None:
    """Minimise exactly on the cone's face through `vector`, dropping entries that change sign."""
    indices, vector = pool[vector != 0], vector[vector != 0]
    problem.try_candidate(indices, vector)
    for _ in range(REFINEMENT_STEPS):
        size = len(indices)
        cost = 2 * estimate_eigh_cost(size) + estimate_product_cost(size, problem.columns.n, size)
        if problem.is_tight or size <= problem.t or not budget.try_charge(cost):
            return
        Z = problem.columns.take(indices)
        gram = Z.T @ Z
        normal = np.sign(vector)
        normal[problem.find_head_indices(vector)] *= -problem.alpha
        problem.try_candidate(indices, _project_onto_min_eigenspace(gram, vector))
        solution = _project_onto_min_eigenspace(restrict_to_hyperplanes(gram, normal), vector)
        problem.try_candidate(indices, solution)
        has_same_sign = solution * vector > 0
        if has_same_sign.all():
            return
        indices, vector = indices[has_same_sign], solution[has_same_sign]


def _project_onto_min_eigenspace(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Project `vector` onto the smallest eigenvalue's eigenspace; if 0, return a basis vector."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    basis = eigenvectors[:, eigenvalues <= eigenvalues[0] + EIGENVALUE_TOLERANCE / 2]
    coordinates = vector @ basis
    return basis @ coordinates if coordinates.any() else basis[:, 0]
