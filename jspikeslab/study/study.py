"""A simulation study: replicates of each point in a grid of data settings and methods."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..core.validation import validate_integer, validate_real
from ..execution.progress import ProgressBar
from ..io.tables import write_table
from ..simulate.simulator import Simulated
from .config import read_config
from .grid import Labels, Tables
from .plan import Chunk, Hardware, expand_grid
from .result import StudyResult
from .runners import Scheduler, open_runner
from .scores import DIAGNOSTICS, SCORES
from .specification import FORMAT_VERSION, Specification
from .store import SUMMARY_FILE_NAME, ResultRow, RowStore, open_store

MAX_REPLICATES = 10**9
MAX_EXPORT_TIME_FRACTION = 0.02  # of the running time is spent rewriting results.csv


class Study:
    """A grid of data settings and methods, each fitted to `replicates` simulated data sets.

    `data`, `prior` and `fit` are tables (dicts) of settings. In a table, a list is an axis of the
    grid, and so is a dict of named objects. A list of tables gives the union of their grids. The
    constructor validates every setting, before anything is fitted.

    Args:
        data: The keyword arguments of `simulate.Design`. Alternatively `simulator`, a function
            `(key, **settings)` that returns `(X, y, beta, sigma)`, and its settings.
        replicates: The number of data sets per setting.
        seed: A replicate's data depend only on this seed, its data settings and its index.
        prior: `preset`, and the keyword arguments of the presets. A preset is a name, a function
            of `(n, p)` or a `SpikeSlab`. A preset or a list of presets may replace the table.
        fit: `method` and the keyword arguments of its fit; `select`, a rule of `Posterior.select`;
            and, for data with missing values, `missing_data`: "model", "complete_cases", "mean" or
            "oracle". A method is "bayes", "sias", "scad", "alasso", a scikit-learn estimator, or
            a function of `(X, y, seed)` that returns `coef`, `(coef, pip)` or
            `(coef, pip, intervals)`.
        level: The level of the intervals whose coverage is scored.
        diagnostics: Whether each row includes the scalars of `diagnostics.contraction`.

    Examples:
        >>> data = dict(n=[50, 100], p=200)
        >>> study = Study(replicates=200, data=data, prior=dict(preset=["default", "castillo"]))
        >>> study
        Study(4 settings, 200 replicates, seed=0)
        >>> study.simulate(setting=2, replicate=7).X.shape
        (100, 200)
    """

    def __init__(
        self,
        *,
        data: Tables,
        replicates: int,
        seed: int = 0,
        prior: object = None,
        fit: Tables | None = None,
        level: float = 0.95,
        diagnostics: bool = True,
    ) -> None:
        self.replicates = validate_integer("replicates", replicates, 1, MAX_REPLICATES)
        self.seed = validate_integer("seed", seed, 0)
        self.level = validate_real("level", level, "in (0, 1)", lambda value: 0 < value < 1)
        if not isinstance(diagnostics, bool):
            raise ValueError(f"diagnostics must be a boolean, got {diagnostics!r}.")
        self.diagnostics = diagnostics
        fit_tables = {} if fit is None else fit
        self._settings = expand_grid(data, _as_prior_tables(prior), fit_tables, self.level)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Study:
        """Read a study from a TOML file.

        Args:
            path: A file whose top-level keys are the arguments of `Study`.
        """
        return cls(**read_config(Path(path)))

    @staticmethod
    def load(out: str | os.PathLike[str]) -> StudyResult:
        """Return the results of a study, which may be unfinished or still running.

        Args:
            out: The study's output directory.
        """
        return StudyResult(out)

    def __repr__(self) -> str:
        return (
            f"Study({len(self._settings)} settings, {self.replicates} replicates, seed={self.seed})"
        )

    @property
    def settings(self) -> list[Labels]:
        """Each setting with its defaults filled in, in the order of the column `setting`."""
        return [setting.labels for setting in self._settings]

    def simulate(self, setting: int, replicate: int) -> Simulated:
        """Return the data set of one row of the results.

        Args:
            setting: An index into `settings`.
            replicate: The index of the replicate.
        """
        setting = validate_integer("setting", setting, 0, len(self._settings) - 1)
        source = self._settings[setting].source
        data_seed, _ = source.derive_seeds(self.seed, validate_integer("replicate", replicate, 0))
        return source.simulate(data_seed)

    def run(
        self,
        out: str | os.PathLike[str],
        *,
        scheduler: Scheduler | None = None,
        chunk_size: int | None = None,
        progress: bool | None = None,
    ) -> StudyResult:
        """Compute the rows that are not yet in `out`, and store each chunk as it finishes.

        Args:
            out: A new directory, or one that contains this study with any number of replicates.
            scheduler: A Dask scheduler's address, a cluster or a `Client`. By default the study
                runs on this machine's devices.
            chunk_size: The number of replicates that are fitted and stored together. The default
                depends on the hardware, n and p.
            progress: Whether to show a progress bar. By default it appears after five seconds, on
                a terminal or in a notebook.

        Returns:
            The results in `out`.
        """
        if chunk_size is not None:
            validate_integer("chunk_size", chunk_size, 1)
        with (
            open_runner(scheduler) as runner,
            open_store(Path(out), self._build_specification()) as store,
        ):
            result = StudyResult(out)
            result.write_rows(store)
            row_count = len(self._settings) * self.replicates
            finished_count = store.count_rows(self.replicates)
            if finished_count < row_count:
                ((_, hardware),) = runner(Hardware.detect, [None])
                chunks = runner(Chunk.run, self._iterate_chunks(store, hardware, chunk_size))
                with ProgressBar(progress, "fits", row_count, initial=finished_count) as bar:
                    _collect_chunks(chunks, store, result, bar)
            write_table(result.summary(), result.folder / SUMMARY_FILE_NAME)
        return result

    def _build_specification(self) -> Specification:
        data_columns = [name for setting in self._settings for name in setting.source.labels]
        fit_columns = [name for setting in self._settings for name in setting.method.labels]
        return {
            "format_version": FORMAT_VERSION,
            "replicates": self.replicates,
            "options": {"seed": self.seed, "level": self.level, "diagnostics": self.diagnostics},
            "labels": list(dict.fromkeys(data_columns + fit_columns)),
            "scores": [*SCORES, *(DIAGNOSTICS if self.diagnostics else ())],
            "settings": [setting.record for setting in self._settings],
        }

    def _iterate_chunks(
        self, store: RowStore, hardware: Hardware, chunk_size: int | None
    ) -> Iterator[Chunk]:
        """Yield the unfinished chunks. Fixed boundaries give a resumed run the same batches."""
        for index, setting in enumerate(self._settings):
            size = chunk_size or hardware.get_chunk_size(setting)
            for start in range(0, self.replicates, size):
                replicates = range(start, min(start + size, self.replicates))
                if unfinished := store.find_unfinished_replicates(index, replicates):
                    yield Chunk(index, setting, unfinished, self.seed, self.level, self.diagnostics)


def _collect_chunks(
    finished_chunks: Iterator[tuple[Chunk, dict[int, ResultRow]]],
    store: RowStore,
    result: StudyResult,
    bar: ProgressBar,
) -> None:
    """Store each chunk on arrival, and export `results.csv` within `MAX_EXPORT_TIME_FRACTION`."""
    next_export_time = 0.0
    try:
        for chunk, rows in finished_chunks:
            store.add_rows(chunk.setting_index, rows)
            bar.advance(len(rows))
            if (start := time.monotonic()) >= next_export_time:
                result.write_rows(store)
                next_export_time = start + (time.monotonic() - start) / MAX_EXPORT_TIME_FRACTION
    finally:
        result.write_rows(store)


def _as_prior_tables(prior: object) -> Tables:
    """Return `prior` as tables, wrapping a preset or a list of presets in `{"preset": prior}`."""
    if prior is None:
        return {}
    entries = prior if isinstance(prior, list | tuple) else [prior]
    tables = [entry for entry in entries if isinstance(entry, Mapping)]
    return tables if len(tables) == len(entries) else {"preset": prior}
