"""Convert a posterior to the `xarray.DataTree` format of ArviZ."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .display import select_top_variables
from .prediction import compute_pointwise_log_likelihood
from .record import PosteriorRecord

if TYPE_CHECKING:
    from xarray import DataTree

MAX_DEFAULT_ELEMENTS = 2**26  # coefficient draws that are exported by default: 512 MiB


def select_default_columns(post: PosteriorRecord) -> np.ndarray:
    """Return the sorted columns with the largest PIPs that fit in `MAX_DEFAULT_ELEMENTS`."""
    max_column_count = max(1, MAX_DEFAULT_ELEMENTS // post.samples.count)
    return np.sort(select_top_variables(post.pip, max_column_count))


def to_datatree(post: PosteriorRecord, columns: np.ndarray, log_likelihood: bool) -> DataTree:
    """Return ArviZ's groups for `columns`, with the pointwise log likelihood if requested."""
    try:
        import xarray as xr
    except ImportError as error:
        raise ImportError("to_arviz requires xarray: pip install 'jspikeslab[arviz]'") from error

    samples, axes = post.samples, ("chain", "draw")
    coords = {axis: np.arange(size) for axis, size in zip(axes, samples.shape, strict=True)}
    scalar_sites = (
        ("intercept", "sigma2", "size")
        if post.likelihood.has_noise_variance
        else ("intercept", "size")
    )
    sites = {
        "xi": ((*axes, "covariate"), samples.get_vector_site("xi", columns).view(np.int8)),
        "beta": ((*axes, "covariate"), samples.get_vector_site("beta", columns)),
        # In xarray, "size" is easily confused with `Dataset.sizes` and `DataArray.size`.
        **{
            site.replace("size", "model_size"): (axes, samples.get_scalar_site(site))
            for site in (*scalar_sites, *samples.scalar_extra_names)
        },
    }
    attrs = {"inference_library": "jspikeslab", "kernel": post.kernel, "num_variables": samples.p}
    names = [post.schema.names[j] for j in columns]
    groups = {"posterior": xr.Dataset(sites, {**coords, "covariate": names}, attrs)}
    row_coords = {"row": np.arange(post.n)}
    if log_likelihood:
        pointwise = compute_pointwise_log_likelihood(post).reshape(*samples.shape, post.n)
        groups["log_likelihood"] = xr.Dataset(
            {"y": ((*axes, "row"), pointwise)}, coords | row_coords
        )
    if post.training.has_response:
        y = np.array(post.training.get_rows("to_arviz").y)
        groups["observed_data"] = xr.Dataset({"y": ("row", y)}, row_coords)
    return xr.DataTree.from_dict(groups)
