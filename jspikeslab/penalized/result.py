"""The result of a penalised fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ..core.validation import validate_real
from ..data.schema import Schema
from ..families.registry import get_family
from ..missing.new_rows import NewRowModel

if TYPE_CHECKING:
    import pandas as pd

# A rectangle rule for expectations under the standard normal distribution.
_QUADRATURE_NODES = np.linspace(-7, 7, 281)
_QUADRATURE_WEIGHTS = np.exp(-(_QUADRATURE_NODES**2) / 2)
_QUADRATURE_WEIGHTS /= _QUADRATURE_WEIGHTS.sum()


class CovariateDistribution(NamedTuple):
    """The fitted normal distribution of `columns`, for missing values in new rows."""

    columns: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    correlation: np.ndarray

    def compute_predictor_moments(
        self, X: np.ndarray, coef: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of (X - mean) coef given each row's observed values."""
        model = NewRowModel.from_correlation(self.mean, self.sd, self.correlation)
        rows, variance = model.condition_rows(X[:, self.columns], coef[None, self.columns])
        return (rows - self.mean) @ coef[self.columns], variance[:, 0]


@dataclass(frozen=True, eq=False, repr=False)
class PenalizedFit:
    """The result of `fit_penalized`, in the units of X and y.

    Attributes:
        coef: (p,) penalised estimates, exactly 0 for an unselected variable.
        se: (p,) standard errors: 0 for an unselected variable, and NaN for a linear combination
            of the `always` columns.
        selected: (p,) mask of the selected variables.
        intercept: The estimated intercept.
        sigma: The maximum likelihood estimate of the noise standard deviation; 1 for a binary
            response.
        lam: The tuned or given lambda.
        converged: Whether EM converged.
        penalty: "scad" or "alasso".
        tuning: The rule that selected lambda, or None if `lam` was given.
        family: The response family.
        n: The number of rows fitted.
        rows_dropped: The number of rows dropped because their response is missing.
        missing: (p,) the number of missing values in each column.
        labels: The two classes of a binary response. Predictions are for the second.
        degrees_of_freedom: Those of the Student t distribution of the intervals; infinite for
            normal intervals.
        notes: The messages of the warnings that the fit issued.
        schema: The names and the encoding of the columns of X.
        covariates: The fitted means, standard deviations and correlations of the covariates.
    """

    coef: np.ndarray
    se: np.ndarray
    selected: np.ndarray
    intercept: float
    sigma: float
    lam: float
    converged: bool
    penalty: str
    tuning: str | None
    family: str
    n: int
    rows_dropped: int
    missing: np.ndarray
    labels: tuple[object, object] | None
    degrees_of_freedom: float
    notes: tuple[str, ...]
    schema: Schema
    covariates: CovariateDistribution

    @property
    def names(self) -> list[str]:
        """The name of each variable."""
        return self.schema.names

    def coef_interval(self, level: float = 0.95) -> np.ndarray:
        """Return (p, 2) confidence intervals conditional on the selected model.

        The interval of an unselected variable is [0, 0].

        Args:
            level: The confidence level, in (0, 1).

        Examples:
            >>> from jspikeslab import fit_penalized
            >>> fit = fit_penalized([0, 1, 2, 3, 4, 5], [0.1, 2.1, 3.8, 6.2, 7.9, 10.0])
            >>> fit.coef_interval(0.9).round(1).tolist()
            [[1.9, 2.0]]
        """
        level = validate_real("level", level, "in (0, 1)", lambda value: 0 < value < 1)
        half_width = stdtrit(self.degrees_of_freedom, (1 + level) / 2) * self.se
        return np.column_stack([self.coef - half_width, self.coef + half_width])

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Return a table, indexed by variable, of selected, coef, se, lower, upper and missing.

        Args:
            level: The confidence level of the columns `lower` and `upper`.

        Examples:
            >>> from jspikeslab import fit_penalized
            >>> fit = fit_penalized({"dose": [0, 1, 2, 3, 4, 5]}, [0.1, 2.1, 3.8, 6.2, 7.9, 10.0])
            >>> fit.summary().coef.round(1).to_dict()
            {'dose': 2.0}
        """
        import pandas as pd

        lower, upper = self.coef_interval(level).T
        columns = {"selected": self.selected, "coef": self.coef, "se": self.se}
        columns |= {"lower": lower, "upper": upper, "missing": self.missing}
        return pd.DataFrame(columns, index=pd.Index(self.names, name="variable"))

    def predict(self, X_new: object) -> np.ndarray:
        """Return the mean response of each new row, or the probability of `labels[1]`.

        Args:
            X_new: An array or a data frame with the columns of X. Missing values are integrated
                out under the normal distribution with the covariates' fitted moments.

        Examples:
            >>> from jspikeslab import fit_penalized
            >>> fit = fit_penalized([0, 1, 2, 3, 4, 5], [0.1, 2.1, 3.8, 6.2, 7.9, 10.0])
            >>> fit.predict([1.0, np.nan]).round(1).tolist()
            [2.0, 5.0]
        """
        covariates = self.covariates
        mean, variance = covariates.compute_predictor_moments(self.schema.encode(X_new), self.coef)
        mean += self.intercept + covariates.mean @ self.coef[covariates.columns]
        family = get_family(self.family)
        if family.is_gaussian:
            return mean
        probability, is_random = family.compute_mean(mean), variance > 0
        logits = mean[is_random, None] + np.sqrt(variance[is_random, None]) * _QUADRATURE_NODES
        probability[is_random] = family.compute_mean(logits) @ _QUADRATURE_WEIGHTS
        return probability

    def __repr__(self) -> str:
        lambda_source = "given" if self.tuning is None else f"by {self.tuning}"
        # A missing level of a factor is counted once, and not in each of its dummies.
        repeat_count = sum(self.missing[dummies[1:]].sum() for dummies in self.schema.factors)
        lines = [
            f"Penalised {self.family} fit ({self.penalty}, lambda {self.lam:.3g} {lambda_source}): "
            f"{self.selected.sum()} of {len(self.coef)} variables selected",
            f"{self.n} rows, {self.missing.sum() - repeat_count} missing values, "
            f"{self.rows_dropped} rows dropped for a missing response",
        ]
        if self.selected.any():
            table = self.summary()[self.selected].drop(columns="selected")
            lines.append(table.to_string(float_format="{:.4g}".format))
        return "\n".join([*lines, *self.notes])
