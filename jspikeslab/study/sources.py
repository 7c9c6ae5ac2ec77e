"""The data sources of a study: a built-in `Design` or a custom simulator."""

import hashlib
import inspect
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from ..core.array_types import AnyArray
from ..core.validation import format_choice_hint, validate_choice
from ..data.labels import check_row_labels
from ..data.schema import Schema
from ..families.registry import FAMILY_NAMES
from ..simulate import settings as design_settings
from ..simulate.simulator import Design, Simulated, make_random_key
from .grid import Label, Labels, NamedValue, Table, iterate_combinations, to_label, unwrap_value
from .specification import Fingerprint

FIT_SEED_COUNT = 2**31

SimulatedBatches = Iterator[tuple[list[int], Simulated]]


@dataclass(frozen=True, eq=False)
class DataSource:
    """A distribution of data sets.

    Attributes:
        labels: The settings as they appear in the results.
        fingerprint: Distinguishes matrices or simulators of the same name.
        simulate: Returns the data set of a 64-bit seed.
        simulate_batches: Simulates several seeds. It yields indices into the seeds, and the data
            sets of those seeds stacked as by `Design.simulate_batch`.
        may_have_missing_values: Whether X can contain NaN.
        cell_count: The approximate number of array elements per data set of a batch.
        schema: The names of the columns of X.
        get_row_inputs: Returns the further keywords of a fit, as `Design.get_row_inputs` does.
    """

    labels: Labels
    fingerprint: Fingerprint
    simulate: Callable[[int], Simulated]
    simulate_batches: Callable[[Sequence[int]], SimulatedBatches]
    n: int
    p: int
    family: str
    may_have_missing_values: bool
    cell_count: int
    schema: Schema
    get_row_inputs: Callable[[AnyArray], dict[str, np.ndarray]] = lambda y: {}

    @property
    def row_input_names(self) -> list[str]:
        """The keys of `get_row_inputs`."""
        return list(self.get_row_inputs(np.zeros(self.n)))

    def derive_seeds(self, seed: int, replicate: int) -> tuple[int, int]:
        """Return the seeds of a replicate's data and of its fit.

        They depend only on `seed`, `labels` and `replicate`. Every method therefore receives the
        same data, whatever the rest of the grid and the setting's index in it.
        """
        digest = hashlib.sha256(f"[{seed}, {self._settings_json}, {replicate}]".encode()).digest()
        return int.from_bytes(digest[:8]), int.from_bytes(digest[8:16]) % FIT_SEED_COUNT

    @cached_property
    def _settings_json(self) -> str:
        settings = {
            key: _canonicalize_value(value) for key, value in self.labels.items() if key != "X"
        }
        return json.dumps(settings, sort_keys=True)


def build_sources(table: Table) -> list[DataSource]:
    """Validate a table of data settings, and return the source of each combination."""
    if "simulator" in table:
        combinations = iterate_combinations(table, ["simulator", "n", "p"])
        return [_build_function_source(**combination) for combination in combinations]
    matrix_hashes: dict[int, str] = {}
    sources = [
        _build_design_source(combination, matrix_hashes)
        for combination in iterate_combinations(table, design_settings.SETTING_RULES)
    ]
    for name in table:
        if table[name] is not None and not any(name in source.labels for source in sources):
            raise design_settings.make_inapplicable_error(name)
    return sources


def hash_arrays(*arrays: ArrayLike) -> str:
    """Return the SHA-256 digest of the dtypes, shapes and contents of `arrays`."""
    hasher = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(array.data)
    return hasher.hexdigest()


def get_display_name(value: object) -> str:
    """Return the name under which a function or an object appears in the results."""
    if isinstance(value, NamedValue):
        return value.name
    if hasattr(value, "get_params"):  # a scikit-learn estimator
        return type(value).__name__
    return getattr(value.func if isinstance(value, partial) else value, "__name__", "custom")


def check_signature(
    name: str, function: Callable[..., object], positional_count: int, keywords: Table
) -> None:
    """Raise ValueError unless `function` accepts `positional_count` arguments and `keywords`."""
    signature = inspect.signature(function)
    try:
        signature.bind(*range(positional_count), **keywords)
    except TypeError as error:
        message = f"{name}{signature} cannot be called: {error}."
        parameters = list(signature.parameters)[positional_count:]
        if unknown := [key for key in keywords if key not in parameters]:
            hint = format_choice_hint(unknown[0], parameters)
            message += f" {unknown[0]!r} is not one of its parameters. {hint}"
        raise ValueError(message) from None


def _build_design_source(combination: Table, matrix_hashes: dict[int, str]) -> DataSource:
    """Return the source of a built-in design. `matrix_hashes` caches each hash of X by its `id`."""
    arguments = {name: unwrap_value(value) for name, value in combination.items()}
    settings = design_settings.resolve_settings(arguments)
    design, X = Design(**settings), settings["X"]
    labels = {
        key: to_label(key, value)
        for key, value in settings.items()
        if key != "X" and value is not None
    }
    fingerprint = None
    if X is not None:
        matrix, matrix_id = combination["X"], id(arguments["X"])
        fingerprint = matrix_hashes[matrix_id] = matrix_hashes.get(matrix_id) or hash_arrays(X)
        name = matrix.name if isinstance(matrix, NamedValue) else f"matrix {fingerprint[:8]}"
        labels = {"X": name, **labels}
    has_missing_values = settings["missing"] != "none"
    cell_count = design.n * design.p
    if X is not None and not has_missing_values:  # X is shared; only signal columns are gathered
        cell_count = design.p + design.n * (1 + settings.get("s", len(settings["beta"] or ())))
    return DataSource(
        labels=labels,
        fingerprint=fingerprint,
        simulate=design.simulate,
        simulate_batches=partial(_simulate_design_batch, design),
        n=design.n,
        p=design.p,
        family=settings["family"],
        may_have_missing_values=has_missing_values,
        cell_count=cell_count,
        schema=design_settings.get_schema(arguments.get("X"), design.p),
        get_row_inputs=design.get_row_inputs,
    )


def _simulate_design_batch(design: Design, seeds: Sequence[int]) -> SimulatedBatches:
    yield list(range(len(seeds))), design.simulate_batch(seeds)


def _build_function_source(simulator: object, **options: object) -> DataSource:
    """Return the source of a custom simulator, after validating one trial data set."""
    function, name = unwrap_value(simulator), get_display_name(simulator)
    if not callable(function):
        raise ValueError(f"simulator must be a function of a JAX key, got {function!r}.")
    labels = {key: to_label(key, value) for key, value in options.items()}
    keywords = {key: unwrap_value(value) for key, value in options.items()}
    family = validate_choice("family", keywords.get("family", "gaussian"), FAMILY_NAMES)
    if "family" not in inspect.signature(function).parameters:
        keywords.pop("family", None)
    check_signature(name, function, 1, keywords)
    simulate = partial(_call_simulator, name, function, keywords)
    trial_output = function(make_random_key(0), **keywords)
    trial = _validate_output(name, trial_output)
    n, p = trial.X.shape
    return DataSource(
        labels={"n": n, "p": p, "simulator": name, **labels},
        # Sums and not a hash, so that a study can resume on a device that rounds differently.
        fingerprint=[float(np.nansum(np.abs(np.asarray(field, float)))) for field in trial],
        simulate=simulate,
        simulate_batches=partial(_stack_by_shape, simulate),
        n=n,
        p=p,
        family=family,
        may_have_missing_values=True,
        cell_count=n * p,
        schema=design_settings.get_schema(trial_output[0], p),
    )


def _stack_by_shape(simulate: Callable[[int], Simulated], seeds: Sequence[int]) -> SimulatedBatches:
    """Call a custom simulator, which need not be traceable, once per seed, and batch by shape."""
    groups: dict[Hashable, dict[int, Simulated]] = defaultdict(dict)
    for index, data in enumerate(map(simulate, seeds)):
        groups[data.X.shape, data.X.dtype, data.y.dtype][index] = data
    while groups:
        _, datasets = groups.popitem()
        Xs, *vectors, complete_Xs = zip(*datasets.values(), strict=True)
        X = complete_X = _stack_matrices(Xs)
        if not all(map(operator.is_, Xs, complete_Xs)):
            complete_X = _stack_matrices(complete_Xs)
        yield list(datasets), Simulated._make([X, *map(np.stack, vectors), complete_X])


def _stack_matrices(matrices: Sequence[np.ndarray]) -> np.ndarray:
    is_shared = all(matrix is matrices[0] for matrix in matrices)
    X = matrices[0] if is_shared else np.stack(matrices)
    return X.astype(float) if X.dtype == object else X


def _call_simulator(
    name: str, function: Callable[..., object], keywords: Table, seed: int
) -> Simulated:
    return _validate_output(name, function(make_random_key(seed), **keywords))


def _validate_output(name: str, output: object) -> Simulated:
    """Validate the return value of a custom simulator, and fill in its optional fields."""
    if not isinstance(output, tuple) or not 3 <= len(output) <= len(Simulated._fields):
        received = f"{len(output)} values" if isinstance(output, tuple) else type(output).__name__
        raise ValueError(
            f"The simulator {name} must return (X, y, beta), optionally followed by sigma, the "
            f"intercept and the complete X, got {received}."
        )
    X = np.asarray(output[0])
    sigma, intercept, complete_X = output[3:] + (np.nan, 0.0, X)[len(output) - 3 :]
    check_row_labels(X=output[0], y=output[1], X_complete=complete_X)
    y, beta = np.asarray(output[1]), np.asarray(output[2], float)
    complete_X = np.asarray(complete_X)
    expected_shapes = X.shape[:1], X.shape[1:], X.shape
    if X.ndim != 2 or (y.shape, beta.shape, complete_X.shape) != expected_shapes:
        raise ValueError(
            f"The simulator {name} must return X, y and beta of shapes (n, p), (n,) and (p,), and "
            f"any complete X in the shape of X, got shapes {X.shape}, {y.shape} and {beta.shape}, "
            f"and {complete_X.shape} for the complete X."
        )
    schema = design_settings.get_schema(output[0], len(beta))
    beta = schema.align_values(output[2], "beta").astype(float)
    return Simulated(X, y, beta, float(sigma), float(intercept), complete_X)


def _canonicalize_value(value: Label) -> Label:
    """Convert integral floats to int, so that 1 and 1.0 give the same seeds."""
    if isinstance(value, list):
        return [_canonicalize_value(entry) for entry in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
