"""Run EM for many data sets and penalties in padded, vectorised blocks, one block per thread."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
import numpy as np
from jax import Array

from ..core.compilation import bounded_jit
from ..core.devices import count_usable_cores, get_devices
from ..core.padding import round_up
from ..execution.threads import open_thread_pool
from .em import EMResult, EMTask, StoppingRule, run_em
from .model import RowLayout
from .penalties import Penalty

Tree = TypeVar("Tree")

MIN_PADDED_SIZE = 32
BATCH_SIZE = 12
"""The EM runs in one `vmap`. All wait for the slowest, so a larger batch is no faster on a CPU."""

SMALL_STEP_COST = 6_000
LARGE_STEP_COST = 30_000
"""Thresholds on the cost of an EM step: the elements of its data plus the cost of its solve."""

_FIELDS_WITHOUT_ROW_AXIS = ("complete_moments", "coding")


@partial(bounded_jit, profile="xla")
def _run_grid(
    tasks: EMTask[Array],
    penalties: Penalty[Array],
    stopping_rule: StoppingRule,
    *,
    layout: RowLayout,
) -> EMResult[Array]:
    run_path = jax.vmap(partial(run_em, layout), in_axes=(None, 0, None))
    return jax.vmap(run_path, in_axes=(0, 0, None))(tasks, penalties, stopping_rule)


def run_paths(
    layout: RowLayout,
    tasks: Sequence[EMTask[np.ndarray]],
    penalties: Sequence[Penalty[np.ndarray]],
    stopping_rule: StoppingRule,
) -> list[EMResult[np.ndarray]]:
    """Run each task at every point of its penalty path.

    The arrays of each penalty, and of each result, have a leading axis for the path.
    """
    shapes = _get_padded_shapes(tasks)
    task_count, path_length = len(tasks), len(penalties[0].rate)
    step_cost = sum(int(np.prod(shape)) for shape in shapes) + layout.column_count**3 // 8
    tasks_per_block, points_per_block = _get_grid_shape(step_cost, task_count, path_length)
    device = get_devices()[0]  # `jax.default_device` is thread-local

    def run_block(offset: tuple[int, int]) -> EMResult[np.ndarray]:
        task_indices = (offset[0] + np.arange(tasks_per_block)).clip(max=task_count - 1)
        point_indices = (offset[1] + np.arange(points_per_block)).clip(max=path_length - 1)
        block = _stack_trees([_pad_task(tasks[i], shapes) for i in task_indices])
        penalty = _stack_trees([index_tree(penalties[i], point_indices) for i in task_indices])
        with jax.enable_x64(True), jax.default_device(device):
            return jax.device_get(_run_grid(block, penalty, stopping_rule, layout=layout))

    path_offsets = range(0, path_length, points_per_block)
    first, *others = [(i, j) for i in range(0, task_count, tasks_per_block) for j in path_offsets]
    blocks = {first: run_block(first)}  # before the others, so that only one thread compiles
    if others:
        with open_thread_pool(count_usable_cores()) as pool:
            blocks.update(zip(others, pool.map(run_block, others), strict=True))

    def concatenate_path(i: int, *segments: np.ndarray) -> np.ndarray:
        return np.concatenate([segment[i % tasks_per_block] for segment in segments])[:path_length]

    return [
        jax.tree.map(
            partial(concatenate_path, i),
            *(blocks[i - i % tasks_per_block, j] for j in path_offsets),
        )
        for i in range(task_count)
    ]


def run_tasks(
    layout: RowLayout,
    tasks: Sequence[EMTask[np.ndarray]],
    penalties: Sequence[Penalty[np.ndarray]],
    stopping_rule: StoppingRule,
) -> list[EMResult[np.ndarray]]:
    """Run each task with a single penalty, whose arrays have shape (slope,)."""
    paths = [index_tree(penalty, np.newaxis) for penalty in penalties]
    return [index_tree(result, 0) for result in run_paths(layout, tasks, paths, stopping_rule)]


def index_tree(tree: Tree, index: int | np.ndarray | None) -> Tree:
    """Return `tree` with each array replaced by `array[index]`."""
    return jax.tree.map(lambda array: array[index], tree)


def get_padded_size(size: int) -> int:
    """Return the padded length of an axis: 32, 48, 64, 96, ..., so that few shapes compile."""
    return round_up(max(size, MIN_PADDED_SIZE), 2, 1)


def _get_grid_shape(step_cost: int, task_count: int, path_length: int) -> tuple[int, int]:
    """Return the number of tasks, and of path points per task, in one compiled call."""
    if step_cost > LARGE_STEP_COST:
        return 1, 1
    if path_length > 1:
        return 1, BATCH_SIZE
    if task_count > BATCH_SIZE:
        return BATCH_SIZE, 1
    # Replicating a cheap run across the batch costs less than compiling for a batch size of 1.
    return 1, BATCH_SIZE if step_cost < SMALL_STEP_COST else 1


def _get_padded_shapes(tasks: Sequence[EMTask[np.ndarray]]) -> list[tuple[int, ...]]:
    """Return the common padded shape of each leaf of the tasks' data."""
    task_shapes = [[leaf.shape for leaf in jax.tree.leaves(task.data)] for task in tasks]
    max_shapes = [np.max(shapes, axis=0).tolist() for shapes in zip(*task_shapes, strict=True)]
    has_row_axis = [
        name not in _FIELDS_WITHOUT_ROW_AXIS
        for name, field in tasks[0].data._asdict().items()
        for _ in jax.tree.leaves(field)
    ]
    return [
        (get_padded_size(shape[0]), *shape[1:]) if is_padded else tuple(shape)
        for shape, is_padded in zip(max_shapes, has_row_axis, strict=True)
    ]


def _pad_task(task: EMTask[np.ndarray], shapes: list[tuple[int, ...]]) -> EMTask[np.ndarray]:
    leaves, structure = jax.tree.flatten(task.data)
    padded = [np.zeros(shape, leaf.dtype) for leaf, shape in zip(leaves, shapes, strict=True)]
    for target, leaf in zip(padded, leaves, strict=True):
        target[tuple(map(slice, leaf.shape))] = leaf
    return task._replace(data=jax.tree.unflatten(structure, padded))


def _stack_trees(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: np.array(arrays), *trees)
