"""Compare each z-score with the value that R predicts from the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..data.summary_inputs import estimate_matrix_memory, read_z_scores
from ..execution.memory import check_allocations
from ..posterior.display import format_name
from ..posterior.plots import NEGATIVE_COLOR, NEUTRAL_COLOR, create_figure
from .ld_agreement import check_agreement
from .ld_model import LDModel

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_ANNOTATIONS = 10


def check_ld(
    z: ArrayLike, R: ArrayLike, n: ArrayLike, *, names: Sequence[str] | None = None
) -> pd.DataFrame:
    """Return a table that compares each z-score with its expected value given the others.

    `fit_summary` runs the same check, and takes `z`, `R`, `n` and `names` in the same form.

    Returns:
        One row per variable, indexed by name. `expected` and `std` are the mean and standard
        deviation of `z` given the other z-scores, with the flipped ones negated. `flip_log_ratio`
        is the log likelihood ratio of `-z` against `z`. `flipped` is True if negating `z` restores
        agreement and no real effects explain `z` as well. A variable with a missing value has NaN.

    Raises:
        ValueError: If z and R disagree as a whole, as squared correlations do.

    Examples:
        >>> R = 0.9 ** abs(np.arange(50)[:, None] - np.arange(50))
        >>> z = 12 * R[20]
        >>> z[22] *= -1
        >>> check_ld(z, R, 50_000).query("flipped").index.tolist()
        ['x22']
    """
    import pandas as pd

    check_allocations(estimate_matrix_memory("R", R))
    scores = read_z_scores({"z": z}, R, n, names)
    if len(scores.z) > 1:
        raise ValueError(f"z must be the vector of one trait, got shape {scores.z.shape}.")
    trait = scores.get_trait(0)
    model = LDModel(scores.get_submatrix(trait.indices), trait.sample_fractions)
    u = trait.correlations * np.sqrt(trait.n)
    is_flipped, fit = check_agreement(model, u, trait.n)
    mean, std = model.predict_from_others(np.where(is_flipped, -u, u), fit)
    z_per_u = np.sqrt((scores.z[0] ** 2 + scores.n[0] - 2)[trait.indices] / trait.n)
    columns = {
        "expected": mean * z_per_u,
        "std": std * z_per_u,
        "flip_log_ratio": -2 * u * mean / std**2,
    }
    table = pd.DataFrame(columns, trait.indices).reindex(range(len(scores.R)))
    table.insert(0, "z", scores.z[0])
    table["flipped"] = table.index.isin(trait.indices[is_flipped])
    return table.set_axis(pd.Index(scores.schema.names, name="variable"))


def plot_ld(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """Plot the observed against the expected z-scores, and label the flipped variables.

    Args:
        table: The result of `check_ld`.
        ax: The axes. By default, a new figure is created.

    Examples:
        >>> R = 0.9 ** abs(np.arange(50)[:, None] - np.arange(50))
        >>> plot_ld(check_ld(12 * R[20], R, 50_000)).axes[0].get_ylabel()
        'observed z'
    """
    ax = create_figure()[1] if ax is None else ax
    flipped, others = table[table["flipped"]], table[~table["flipped"]]
    ax.axline((0, 0), slope=1, color=NEUTRAL_COLOR, linewidth=0.8)
    ax.scatter(others["expected"], others["z"], s=12, color=NEUTRAL_COLOR)
    ax.scatter(flipped["expected"], flipped["z"], color=NEGATIVE_COLOR, marker="D")
    for name, row in flipped.nlargest(MAX_ANNOTATIONS, "flip_log_ratio").iterrows():
        position = row["expected"], row["z"]
        ax.annotate(
            format_name(name), position, (6, 4), textcoords="offset points", parse_math=False
        )
    ax.set(xlabel="z expected from the other variables", ylabel="observed z")
    ax.set_title(f"Flipped variables: {len(flipped)}")
    ax.spines[["top", "right"]].set_visible(False)
    return ax.figure.figure
