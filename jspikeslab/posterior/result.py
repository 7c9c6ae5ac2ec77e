"""The public interface of a fitted result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ..core.validation import validate_choice, validate_integer
from ..data.row_inputs import RowInputs
from ..data.schema import Schema
from ..missing.imputation import Imputations, fill_training_table
from . import credible, display, export, intervals, plots, prediction, selection
from .archive import write_archive
from .clusters import summarize_effects
from .correlations import DEFAULT_MIN_PURITY
from .draws import Draws
from .record import LDReport, PosteriorRecord, get_groups, get_missing_counts
from .saved_prior import SavedPrior
from .training import TrainingData

if TYPE_CHECKING:
    import pandas as pd
    from jax.typing import ArrayLike as JaxArrayLike
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataTree

    from ..data.dataset import Dataset
    from ..priors.spike_slab import SpikeSlab

Variables = int | str | Sequence[int | str] | np.ndarray
SELECTION_RULES = ("median", "map", "fdr")
SITES = ("xi", "beta", "sigma2", "intercept", "size")


class EstimateFields(TypedDict):
    """The attributes of `Posterior` that the sampler computes, as NumPy or JAX values."""

    pip: JaxArrayLike
    pip_mcse: JaxArrayLike
    coef: JaxArrayLike
    intercept: JaxArrayLike
    sigma: JaxArrayLike
    converged: JaxArrayLike
    kernel: str


class Posterior(PosteriorRecord):
    """The posterior of a spike-and-slab regression, in the units of the data.

    `fit`, `fit_many`, `fit_summary` and `load` return it. It prints as a short table, and shares no
    memory with the input data.

    Attributes:
        pip: The posterior inclusion probability (PIP) of each variable, with shape (p,).
        pip_mcse: The Monte Carlo standard errors of `pip`, with shape (p,).
        coef: The model-averaged posterior mean coefficients, with shape (p,).
        intercept: The posterior mean intercept.
        sigma: The posterior mean of the noise standard deviation, or of the scale of Student's t.
        converged: Whether every PIP reached the requested accuracy, `pip_tol`.
        kernel: The name of the algorithm that ran.
        family: The `family` of the fit.
        labels: The two classes of a binomial response; the second is modelled as 1.
        n: The number of rows used.
        rows_dropped: The number of rows excluded for a missing response or a zero weight.
        always: The indices of the columns that were forced into every model.
        unidentified: The indices of the other columns that are linear combinations of the `always`
            columns. They are in no model, and their intervals are NaN.
        samples: The draws, in sparse form. `draws` returns them as dense arrays.
        imputed: Posterior draws of the missing values of X, or None if there were none or the
            result was saved without its data.
        ld: After a fit to z-scores, the allowance for error in R, as a named tuple with the fields
            `error`, `ridge`, `background`, `flipped` and `missing`; otherwise None.

    Examples:
        >>> post = jss.fit(X, y, seed=0)  # y = 2 x0 - x1 + noise
        >>> post.pip[:2].round(2).tolist()
        [1.0, 1.0]
    """

    @classmethod
    def from_fit(
        cls,
        dataset: Dataset,
        draws: Draws,
        *,
        prior: SpikeSlab,
        imputed: Imputations | None = None,
        **estimates: Unpack[EstimateFields],
    ) -> Posterior:
        """Build the result of a fit to the rows of `dataset`."""
        return cls(
            family=dataset.family.name,
            labels=dataset.labels,
            n=dataset.n,
            rows_dropped=dataset.rows_dropped,
            always=dataset.always,
            unidentified=dataset.unidentified.copy(),
            samples=draws,
            schema=dataset.schema,
            training=TrainingData.from_draws(
                draws, dataset.X, dataset.y, dataset.weights, dataset.row_inputs
            ),
            row_input_names=tuple(dataset.row_inputs.to_dict()),
            stated_prior=prior,
            imputed=imputed,
            **estimates,  # type: ignore[arg-type]  # `__post_init__` converts them
        )

    @classmethod
    def from_summary(
        cls,
        factor: np.ndarray,
        n: int,
        draws: Draws,
        *,
        names: Sequence[str] | None = None,
        always: ArrayLike = (),
        unidentified: ArrayLike = (),
        ld: LDReport | None = None,
        prior: SpikeSlab,
        **estimates: Unpack[EstimateFields],
    ) -> Posterior:
        """Build the result of a fit to the centred Gram matrix `factor.T @ factor` of n rows."""
        return cls(
            family="gaussian",
            labels=None,
            n=int(n),
            rows_dropped=0,
            always=np.asarray(always),
            unidentified=np.asarray(unidentified, np.intp),
            samples=draws,
            schema=Schema(draws.p, None if names is None else tuple(map(str, names))),
            training=TrainingData.from_draws(draws, np.asarray(factor)),
            ld=ld,
            stated_prior=prior,
            **estimates,  # type: ignore[arg-type]  # `__post_init__` converts them
        )

    def __repr__(self) -> str:
        return display.format_text(self)

    def _repr_html_(self) -> str:
        return display.format_html(self)

    @property
    def p(self) -> int:
        """The number of variables, counting each dummy variable of a factor."""
        return self.samples.p

    @property
    def names(self) -> list[str]:
        """The names of the variables: x0, x1, ... for an unlabelled matrix."""
        return self.schema.names

    @property
    def group_pip(self) -> pd.Series:
        """The inclusion probability of each group or factor, indexed by its label.

        Examples:
            >>> float(post.group_pip["x0"].round(2))  # without groups, each column is its own
            1.0
        """
        import pandas as pd

        groups = get_groups(self)
        pip = self.pip[groups.select_representatives(self.pip)]
        return pd.Series(pip, pd.Index(groups.labels, name="group"), name="pip")

    @property
    def prior(self) -> SpikeSlab | SavedPrior:
        """The `SpikeSlab` prior; after `load`, only its description if it has custom parts."""
        prior = self.stated_prior
        return prior.restored if isinstance(prior, SavedPrior) else prior

    @property
    def missing(self) -> dict[str, int]:
        """The number of missing values of each incomplete variable, among the rows used."""
        columns, counts, _ = get_missing_counts(self)
        return {self.names[j]: int(count) for j, count in zip(columns, counts, strict=True)}

    def impute(self, X: object, draw: int | None = None) -> np.ndarray | pd.DataFrame:
        """Return a copy of the training covariates with their missing values imputed.

        An array input gives an array, and a table gives a pandas data frame. Rows that the fit
        excluded keep their missing values.

        Args:
            X: The covariates, as they were passed to `fit`.
            draw: The index of one posterior draw, less than `len(imputed.values)`, for multiple
                imputation. By default a numeric value is imputed by its posterior mean, and a
                factor by its most probable level.

        Examples:
            >>> bool((post.impute(X) == X).all())  # X has no missing values
            True
        """
        if self.missing:
            self.training.get_rows("impute")
        if draw is not None:
            max_draw = np.inf if self.imputed is None else len(self.imputed.values) - 1
            draw = validate_integer("draw", draw, 0, max_draw)
        return fill_training_table(self.imputed, self.schema, X, draw)

    def draws(self, site: str, variables: Variables | None = None) -> np.ndarray:
        """Return unweighted draws, with chain and draw as the first two axes.

        Args:
            site: "xi" (inclusion indicators) or "beta", which have a third axis over variables;
                or "sigma2", "intercept" or "size" (the number of included variables or groups);
                or a further parameter of the model, such as "dispersion", "df" or "cluster_sd".
            variables: Indices or names that select a subset of "xi" or "beta", for large p.

        Examples:
            >>> bool(post.draws("xi", ["x0", "x1"]).all())
            True
            >>> round(float(post.draws("beta")[..., 0].mean()))
            2
        """
        if validate_choice("site", site, (*SITES, *self.samples.scalar_extra_names)) in (
            "xi",
            "beta",
        ):
            return self.samples.get_vector_site(site, self._resolve_columns(variables))
        if variables is not None:
            raise ValueError(f"variables= applies to 'xi' and 'beta' only, got site={site!r}.")
        return self.samples.get_scalar_site(site)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Return a table with one row per variable, in column order and indexed by name.

        Its columns are `pip`, `pip_mcse`, `coef`, the bounds `lower` and `upper` of
        `coef_interval(level)`, and `credible_set`: the 1-based index of the variable's set in
        `credible_sets(level)`, or 0 if it is in no set. After a fit with groups, `group` has each
        variable's label.

        Args:
            level: The posterior probability of the intervals and of the credible sets.

        Examples:
            >>> post.summary().query("pip > 0.5").coef.round().to_dict()
            {'x0': 2.0, 'x1': -1.0}
        """
        import pandas as pd

        lower, upper = self.coef_interval(level).T
        set_numbers = np.zeros(self.p, int)
        for set_number, credible_set in enumerate(self.credible_sets(level), 1):
            set_numbers[credible_set.variables] = set_number
        groups = self.samples.groups
        return pd.DataFrame(
            {
                "pip": self.pip,
                "pip_mcse": self.pip_mcse,
                "coef": self.coef,
                "lower": lower,
                "upper": upper,
                "credible_set": set_numbers,
                **({} if groups is None else {"group": [groups.labels[i] for i in groups.codes]}),
            },
            index=pd.Index(self.names, name="variable"),
        )

    def coef_interval(self, level: float = 0.95, variables: Variables | None = None) -> np.ndarray:
        """Return equal-tailed credible intervals for the coefficients, with shape (variables, 2).

        The intervals are model-averaged, so that of a rarely included variable is [0, 0].

        Args:
            level: The posterior probability of each interval.
            variables: Indices or names of the variables. By default, all.

        Examples:
            >>> lower, upper = post.coef_interval(0.99, "x0")[0]
            >>> bool(lower < 2 < upper)
            True
        """
        return intervals.compute_coefficient_intervals(
            self.samples, self._resolve_columns(variables), level, self.unidentified
        )

    def cluster_effects(self, level: float = 0.95) -> pd.DataFrame:
        """Return a table of the random intercepts of a fit with `clusters`, indexed by label.

        Its columns are `effect` (the posterior mean) and the equal-tailed bounds `lower` and
        `upper`. The labels are converted to text.

        Args:
            level: The posterior probability of each interval.

        Examples:
            >>> post.cluster_effects()
            Traceback (most recent call last):
            ValueError: cluster_effects requires a fit with clusters=, got one without it.
        """
        return summarize_effects(self, level)

    def credible_sets(
        self, coverage: float = 0.95, min_purity: float = DEFAULT_MIN_PURITY
    ) -> list[credible.CredibleSet]:
        """Return disjoint groups of correlated variables that each contain a signal.

        Columns that are forced in with `always` are not discoveries, and are in no set.

        Args:
            coverage: The minimum posterior probability that at least one member is in the model.
            min_purity: The minimum absolute correlation between two members.

        Examples:
            >>> sorted(credible_set.names for credible_set in post.credible_sets())
            [('x0',), ('x1',)]
        """
        return credible.find_credible_sets(self, coverage, min_purity)

    def top_models(self, k: int = 5) -> pd.DataFrame:
        """Return a table of the most probable models, in order of decreasing probability.

        The columns are `probability` (the fraction of draws), `size` (a group counts once),
        `variables` (column indices) and `names`.

        Args:
            k: The number of models. If fewer were sampled, all are returned.

        Examples:
            >>> post.top_models(3).names[0]
            ('x0', 'x1')
        """
        import pandas as pd

        is_lead = self.samples.is_lead
        models, probabilities = selection.find_top_models(self.samples, validate_integer("k", k, 1))
        return pd.DataFrame(
            {
                "probability": probabilities,
                "size": [int(is_lead[model].sum()) for model in models],
                "variables": [tuple(model.tolist()) for model in models],
                "names": [tuple(self.names[j] for j in model) for model in models],
            }
        )

    def select(self, rule: str | None = None, *, fdr: float | None = None) -> np.ndarray:
        """Return the sorted column indices of one model.

        Args:
            rule: "median" (the default) for the variables with a PIP above 0.5; "map" for the most
                probable model; "fdr" for the largest set of variables whose posterior false
                discovery rate is at most `fdr`. `always` columns are selected, but are not counted
                as discoveries.
            fdr: The maximum false discovery rate, 0.05 by default. Passing it implies "fdr".

        Examples:
            >>> post.select().tolist(), post.select("map").tolist(), post.select(fdr=0.01).tolist()
            ([0, 1], [0, 1], [0, 1])
        """
        if rule is None:
            rule = "median" if fdr is None else "fdr"
        if validate_choice("rule", rule, SELECTION_RULES) == "fdr":
            pip = self.pip * self.samples.is_lead
            pip[self.always] = 0
            max_fdr = selection.DEFAULT_FDR if fdr is None else fdr
            leads = selection.select_fdr_model(pip, max_fdr)
            return np.union1d(self.samples.expand_groups(leads), self.always)
        if fdr is not None:
            raise ValueError(
                f"fdr= applies to the rule 'fdr' only, got fdr={fdr!r} and rule={rule!r}."
            )
        if rule == "median":
            return selection.select_median_model(self.pip)
        return selection.find_top_models(self.samples, 1)[0][0]

    def predict(
        self,
        X_new: object,
        *,
        offset: object = None,
        trials: object = None,
        clusters: object = None,
    ) -> np.ndarray:
        """Return the posterior mean response of each of m new rows, with shape (m,).

        For a binomial response this is the posterior mean probability of `labels[1]`. A missing
        value is integrated out, conditionally on the observed values of its row.

        Args:
            X_new: The new rows. The columns of a table are matched by name, and those of an array
                by position. After `fit_summary`, centre and scale them like the statistics.
            offset: The offset of each new row, or a scalar. Required after a fit with an offset.
            trials: After a fit with trials, their number in each new row, or a scalar. The result
                is then a number of successes instead of a probability.
            clusters: After a fit with clusters, the label of each new row. A known cluster adds
                its effect. That of any other label, or of every row by default, is integrated out.

        Examples:
            >>> post.predict(X[:3]).shape
            (3,)
        """
        X, rows = prediction.read_new_rows(self, X_new, RowInputs(offset, trials, None, clusters))
        return prediction.predict_mean(self, X, rows)

    def predict_interval(
        self,
        X_new: object,
        level: float = 0.9,
        *,
        weights: ArrayLike | None = None,
        offset: object = None,
        trials: object = None,
        clusters: object = None,
    ) -> np.ndarray:
        """Return an equal-tailed prediction interval for each of m new rows, with shape (m, 2).

        It accounts for the noise and for the uncertainty in the model and its coefficients. For a
        binomial response without `trials` it is a credible interval for the probability.

        Args:
            X_new: The new rows, as for `predict`.
            level: The posterior predictive probability of each interval.
            weights: The precision weights of the new rows, on the scale of the fit's weights: the
                noise variance is sigma^2 / weight. Required after a weighted fit. `np.inf` excludes
                the noise, which gives a credible interval for the mean.
            offset: As for `predict`.
            trials: As for `predict`.
            clusters: As for `predict`.

        Examples:
            >>> lower, upper = post.predict_interval(X, 0.9).T
            >>> bool(0.8 < np.mean((lower < y) & (y < upper)) < 0.99)
            True
        """
        tail_probability = intervals.compute_tail_probability(level)
        row_inputs = RowInputs(offset, trials, None, clusters)
        X, rows = prediction.read_new_rows(self, X_new, row_inputs, weights)
        row_weights = prediction.validate_new_weights(self, weights, len(X))
        return prediction.compute_prediction_intervals(self, X, rows, tail_probability, row_weights)

    def plot(
        self, kind: str = "overview", *, ax: Axes | None = None, top: int | None = None
    ) -> Figure:
        """Plot the posterior, and return the Matplotlib figure.

        Args:
            kind: "pip" (with the credible sets), "coef" (with intervals), "models" (the most
                probable ones), "trace", or "overview" for all four panels.
            ax: The axes for a single panel. By default, a new figure is created.
            top: The number of sets, variables, models or chains to show.

        Examples:
            >>> post.plot("pip").axes[0].get_title()
            'Inclusion probabilities'
        """
        return plots.plot_posterior(self, kind, ax, top)

    def to_arviz(
        self, variables: Variables | None = None, *, log_likelihood: bool | None = None
    ) -> DataTree:
        """Return the draws as an `xarray.DataTree`, for ArviZ.

        The group `posterior` contains `xi` and `beta` (over the dimension `covariate`),
        `intercept`, `model_size` and, for a Gaussian response, `sigma2`. The groups
        `log_likelihood` and `observed_data` contain `y`, as `arviz.loo` requires. ArviZ 1 accepts
        the tree directly; with ArviZ 0.23, convert it with `arviz.from_datatree`.

        Args:
            variables: The variables to export. By default all, or, if their coefficient draws would
                exceed 512 MiB, those with the largest PIPs up to that limit.
            log_likelihood: Whether to compute the pointwise log likelihood. By default it is
                computed if the result has its training rows.

        Examples:
            >>> post.to_arviz()["log_likelihood"]["y"].dims
            ('chain', 'draw', 'row')
        """
        if variables is None:
            columns = export.select_default_columns(self)
        else:
            columns = self._resolve_columns(variables)
        if log_likelihood is None:
            log_likelihood = self.training.has_response
        return export.to_datatree(self, columns, log_likelihood)

    def save(self, path: str | os.PathLike[str], *, include_data: bool = False) -> None:
        """Write the result to a file that `jspikeslab.load` reads.

        Args:
            path: The path, to which no suffix is added. An existing file is replaced atomically.
            include_data: Whether to store X, y, the weights, the imputations and the cluster
                effects, which `impute`, the pointwise log likelihood and predictions for known
                clusters require. By default the file has no row-level data.

        Examples:
            >>> post.save(output_directory / "fit.npz")
        """
        write_archive(self, path, include_data)

    def _resolve_columns(self, variables: Variables | None) -> np.ndarray:
        """Convert names, indices or a mask to column indices. None selects all columns."""
        if variables is None:
            return np.arange(self.p)
        return self.schema.find_columns(variables, "variables")
