"""The benchmark's data sets: standardised columns, and a response whose sigma is near 1."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.data.tables import read_table
from jspikeslab.families.registry import get_family
from jspikeslab.simulate.simulator import dataset


class Problem(NamedTuple):
    """Data, and the prior's expected model size s: the inclusion probability is s / p."""

    X: np.ndarray
    y: np.ndarray
    s: int
    family: str


@dataclass(frozen=True, kw_only=True)
class Workload:
    """AR(1) data drawn by seed, or a file whose first column is the response.

    Simulated signals range from 1 to 4 times `signal` * sqrt(2 log p / n). A file's response is
    divided by `sigma`, and its `group_column` is regressed out, because some baselines cannot force
    a column into the model. A timed run lasts `seconds`, which must dominate each baseline's
    set-up. If `heritability` is set, the data are n random rows and every 8th marker of the file,
    and every marker has a small normal effect on the response.
    """

    s: int
    seconds: float = 1.0
    family: str = "gaussian"
    n: int | None = None
    p: int | None = None
    rho: float = 0.5
    signal: float = 1.0
    file: str | None = None
    sigma: float = 1.0
    group_column: str | None = None
    heritability: float | None = None

    @property
    def is_random(self) -> bool:
        """Whether each seed gives a different data set."""
        return self.file is None or self.heritability is not None

    def load(self, seed: int = 0, data_directory: Path | None = None) -> Problem:
        """Draw the data set of a seed, or read the file from `data_directory`."""
        if self.file is None:
            X, y, *_ = dataset(
                self.n,
                self.p,
                s=self.s,
                seed=seed,
                family=self.family,
                correlation="ar1",
                rho=self.rho,
                pattern="ramp",
                signal=self.signal,
                signal_unit="threshold",
            )
        elif data_directory is None:
            raise ValueError(f"--data is required: give the directory that contains {self.file}.")
        else:
            table = read_table(data_directory / self.file)
            X, y = table.iloc[:, 1:], table.iloc[:, 0]
            if self.heritability is not None:
                X, y = self._simulate_polygenic(
                    X.drop(columns=self.group_column).to_numpy(float), seed
                )
            elif self.group_column is not None:
                groups = table.groupby(self.group_column)
                within_group = table.drop(columns=self.group_column) - groups.transform("mean")
                X, y = within_group.iloc[:, 1:], within_group.iloc[:, 0]
        data = prepare_dataset(X, y, family=get_family(self.family))
        y = (data.y - data.y.mean()) / self.sigma if self.family == "gaussian" else data.y
        return Problem(data.standardize_columns(~data.constant), y, self.s, self.family)

    def _simulate_polygenic(self, markers: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        X = markers[rng.choice(len(markers), self.n, replace=False), ::8]
        X = X[:, X.std(0) > 0]
        genetic_value = (X - X.mean(0)) / X.std(0) @ rng.normal(size=X.shape[1])
        genetic_value *= np.sqrt(self.heritability / (1 - self.heritability)) / genetic_value.std()
        return X, genetic_value + rng.normal(size=self.n)


WORKLOADS = {
    "W1": Workload(n=100, p=200, s=5),
    "W2": Workload(n=200, p=1000, s=10, rho=0.6),
    "W3": Workload(n=500, p=5000, s=10, rho=0.9, seconds=2.0),
    "W4": Workload(n=1000, p=50000, s=20, seconds=6.0),
    "W5": Workload(n=2000, p=5000, s=300, signal=0.5, seconds=6.0),
    "R1": Workload(file="riboflavin.csv.gz", s=5, sigma=0.35, seconds=2.0),
    "R2": Workload(file="n3finemapping.csv.gz", s=5, sigma=2.5),
    "R3": Workload(file="mice.csv.gz", s=200, sigma=0.048, group_column="GENDER", seconds=6.0),
    "D1": Workload(
        file="mice.csv.gz", s=5, n=600, group_column="GENDER", heritability=0.4, seconds=2.0
    ),
    "B1": Workload(n=200, p=1000, s=5, signal=2.0, family="binomial"),
    "B2": Workload(file="leukemia.csv.gz", s=5, family="binomial", seconds=2.0),
    "N1": Workload(n=100, p=200, s=5, signal=0.5, family="negative_binomial"),
}
