"""Fingerprints of rival methods, which detect a change between the runs of a study."""

import dis
import hashlib
import inspect
import re
from collections.abc import Mapping, Set
from functools import partial
from numbers import Number
from types import CodeType, FunctionType

import numpy as np

from .rivals import is_estimator
from .sources import hash_arrays

MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def compute_method_fingerprint(method: object) -> str:
    """Hash an estimator's class and parameters, or a function's bytecode and constants.

    Examples:
        >>> len(set(map(compute_method_fingerprint, [lambda x: x + 1, lambda x: x - 1])))
        2
    """
    return hashlib.sha256(repr(_describe_value(method)).encode()).hexdigest()


def _describe_value(value: object) -> object:
    """Return nested lists of strings that are equal for equal values in different processes."""
    if isinstance(value, FunctionType):
        value = [value.__code__, value.__defaults__, value.__kwdefaults__, _get_constants(value)]
    elif isinstance(value, CodeType):
        value = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, partial):
        value = [value.func, value.args, value.keywords]
    elif is_estimator(value) and not isinstance(value, type):
        value = [type(value).__name__, value.get_params(deep=False)]  # type: ignore[attr-defined]
    elif inspect.ismethod(value):
        value = [value.__func__]
    elif isinstance(value, np.ndarray) and value.dtype != object:
        return hash_arrays(value)
    if isinstance(value, Mapping | Set):
        entries = value.items() if isinstance(value, Mapping) else value
        return sorted(map(_describe_value, entries), key=repr)
    if isinstance(value, list | tuple):
        return list(map(_describe_value, value))
    return MEMORY_ADDRESS.sub("", repr(value))


def _get_constants(function: FunctionType) -> dict[str, object]:
    """Return the numbers and strings that `function` reads from outer scopes and never assigns."""
    variables = inspect.getclosurevars(function)
    assigned_names = {
        instruction.argval
        for instruction in dis.get_instructions(function)
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    return {
        name: value
        for name, value in {**variables.globals, **variables.nonlocals}.items()
        if isinstance(value, Number | str) and name not in assigned_names
    }
