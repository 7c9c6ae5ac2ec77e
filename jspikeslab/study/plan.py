"""A study's settings, and the chunks of replicates that are scheduled as tasks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from ..core.devices import get_platform, get_worker_devices
from ..execution.memory import MAX_CHUNK_SIZE
from . import grid, methods, scores
from .methods import FitMethod
from .sources import DataSource, build_sources
from .specification import SettingRecord
from .store import ResultRow

MAX_REPLICATES_PER_CORE, MAX_CELLS_PER_CORE = 32, 2**24
MAX_CELLS_PER_ACCELERATOR = 2**28
MAX_CHUNK_CELLS = 2**29  # over all matrices of a chunk, even if that leaves cores idle
RESERVED_COLUMNS = ("setting", "replicate", "replicates", "failed", *scores.TEXT_COLUMNS)


@dataclass(frozen=True, eq=False)
class Setting:
    """One point of the grid: a data source and a method that fits its data sets."""

    source: DataSource
    method: FitMethod

    @property
    def labels(self) -> grid.Labels:
        """The columns that describe the setting in the results."""
        return self.source.labels | self.method.labels

    @property
    def record(self) -> SettingRecord:
        """The entry that identifies the setting in the stored specification."""
        return {
            "labels": self.labels,
            "fingerprints": {"data source": self.source.fingerprint, **self.method.fingerprints},
        }


@dataclass(frozen=True, eq=False)
class Chunk:
    """A picklable task: some replicates of one setting, and the study's options."""

    setting_index: int
    setting: Setting
    replicates: Sequence[int]
    seed: int
    level: float
    diagnostics: bool

    def run(self) -> dict[int, ResultRow]:
        """Simulate, fit and score the replicates, and return their rows by replicate index."""
        source, method = self.setting.source, self.setting.method
        replicates = np.array(self.replicates)
        data_seeds, fit_seeds = zip(
            *(source.derive_seeds(self.seed, replicate) for replicate in self.replicates),
            strict=True,
        )
        rows: dict[int, ResultRow] = {}
        for indices, data in source.simulate_batches(data_seeds):
            seeds = [fit_seeds[index] for index in indices]
            batch_rows = method.fit_and_score(data, seeds, self.level, self.diagnostics)
            rows.update(zip(replicates[indices].tolist(), batch_rows, strict=True))
        return rows


@dataclass(frozen=True)
class Hardware:
    """The devices of a worker process."""

    has_accelerator: bool
    device_count: int  # accelerators, or CPU cores

    @classmethod
    def detect(cls, _: None = None) -> "Hardware":
        """Return this process's hardware. The unused argument lets a `Runner` call this."""
        return cls(get_platform() != "cpu", len(get_worker_devices()))

    def get_chunk_size(self, setting: Setting) -> int:
        """Return a chunk size that occupies every device, but bounds memory and lost progress."""
        max_cells, max_size = MAX_CELLS_PER_CORE, MAX_REPLICATES_PER_CORE
        if self.has_accelerator:
            max_cells, max_size = MAX_CELLS_PER_ACCELERATOR, MAX_CHUNK_SIZE
        cell_count = setting.source.cell_count
        batch_size = setting.method.keywords.get("batch_size")
        size_per_device = (
            int(batch_size)
            if isinstance(batch_size, Integral)
            else max(1, min(max_size, max_cells // cell_count))
        )
        return max(1, min(size_per_device * self.device_count, MAX_CHUNK_CELLS // cell_count))


def expand_grid(
    data: grid.Tables, prior: grid.Tables, fit: grid.Tables, level: float
) -> list[Setting]:
    """Validate the three sections of a study, and return the distinct settings of their product."""
    sources = [source for table in grid.as_tables("data", data) for source in build_sources(table)]
    prior_combinations = _expand_section("prior", prior, slowest_key="preset")
    fit_combinations = _expand_section("fit", fit, slowest_key="method")
    settings: dict[str, Setting] = {}
    for source in sources:
        for method in methods.iterate_methods(source, fit_combinations, prior_combinations, level):
            _add_setting(settings, Setting(source, method))
    fit_methods = [setting.method for setting in settings.values()]
    methods.check_keys_used(fit_combinations, prior_combinations, fit_methods)
    return list(settings.values())


def _expand_section(section: str, tables: grid.Tables, slowest_key: str) -> list[grid.Table]:
    return [
        combination
        for table in grid.as_tables(section, tables)
        for combination in grid.iterate_combinations(table, [slowest_key])
    ]


def _add_setting(settings: dict[str, Setting], setting: Setting) -> None:
    """Add `setting` unless it is a duplicate, which occurs when an axis does not apply to it."""
    reserved = {*RESERVED_COLUMNS, *scores.SCORES, *scores.DIAGNOSTICS}
    for name in reserved.union(setting.method.labels).intersection(setting.source.labels):
        raise ValueError(f"The data setting {name!r} has the name of a result column. Rename it.")
    for name in reserved.intersection(setting.method.labels):
        raise ValueError(f"The fit setting {name!r} has the name of a result column. Rename it.")
    existing = settings.setdefault(json.dumps(setting.labels, sort_keys=True), setting)
    if existing.record != setting.record:
        raise ValueError(
            "Two different methods, priors, simulators or matrices have the same name in "
            f"{setting.labels}. Name them with a dict, as in "
            "preset={'narrow': first, 'wide': second}."
        )
    grid.check_grid_size(len(settings))
