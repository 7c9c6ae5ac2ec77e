"""Compiler options, and a bounded cache of compiled programs.

`jax.jit` keeps a program for every shape that it has seen. On a CPU each holds hundreds of memory
mappings, and Linux allows a process 65,530. Here each signature gets its own `jit` wrapper in an
LRU cache, and JAX frees a program together with its wrapper.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from operator import attrgetter
from typing import Generic, Literal, TypeVar, cast

import jax
from jax.extend.core import get_opaque_trace_state

from .devices import get_devices, get_platform

Result = TypeVar("Result")

MAX_CACHED_PROGRAMS = 128

Profile = Literal["xla", "sampling", "control", "auxiliary"]
Options = dict[str, bool | int | str]

# These programs are hundreds of tiny loops, which LLVM's costlier passes do not speed up.
_CPU_OPTIONS: Options = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_prefer_vector_width": 512,
}
# This emitter, which JAX 0.11 removes, compiles twice as fast but gives slower code.
_QUICK_EMITTER: Options = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)

COMPILER_OPTIONS: dict[Profile, dict[str, Options]] = {
    "xla": {},  # XLA's defaults
    "sampling": {"cpu": _CPU_OPTIONS},  # for programs that take steps
    "control": {"cpu": _CPU_OPTIONS | _QUICK_EMITTER},  # for the loop's other programs
    "auxiliary": {"cpu": _CPU_OPTIONS | _QUICK_EMITTER},  # for the rest, which mostly compile
}

with jax.core.eval_context():
    _TOP_LEVEL_TRACE = get_opaque_trace_state()

_cache: OrderedDict[Hashable, object] = OrderedDict()
_cache_lock = threading.RLock()
_compiler_threads = ThreadPoolExecutor(thread_name_prefix="jspikeslab-compiler")


class Program(Generic[Result]):
    """A function that is traced for fixed shapes, and compiles in a background thread.

    Attributes:
        output_shapes: The result's pytree, with a `jax.ShapeDtypeStruct` for each array.
    """

    def __init__(self, lowered: jax.stages.Lowered) -> None:
        self.output_shapes: Result = lowered.out_info
        self._compiled: Future[jax.stages.Compiled] = _compiler_threads.submit(lowered.compile)

    def __call__(self, *arguments: object) -> Result:
        return self._compiled.result()(*arguments)


def compile_program(
    function: Callable[..., Result],
    *arguments: object,
    donate_argnums: tuple[int, ...] = (),
    profile: Profile = "auxiliary",
    **static_arguments: Hashable,
) -> Program[Result]:
    """Return the program of `function` for the current device and the shapes of `arguments`.

    The leaves of `arguments` are arrays or `jax.ShapeDtypeStruct`. The caller can trace the next
    program while this one compiles.
    """
    leaves, structure = jax.tree.flatten(arguments)
    signature = tuple(map(attrgetter("shape", "dtype"), leaves))

    def build_program() -> Program[Result]:
        shapes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in signature])
        return Program(
            _wrap_in_jit(function, static_arguments, profile, donate_argnums).lower(*shapes)
        )

    key = function, structure, signature, donate_argnums, profile, *static_arguments.items()
    return _get_cached(key, build_program)


def bounded_jit(
    function: Callable[..., Result], profile: Profile = "auxiliary"
) -> Callable[..., Result]:
    """Like `jax.jit`, in the bounded cache. Keyword arguments are static."""

    @wraps(function)
    def call_function(*arguments: object, **static_arguments: Hashable) -> Result:
        leaves, structure = jax.tree.flatten(arguments)
        # JAX accepts compiler options on the outermost `jit` alone.
        call_profile = profile if get_opaque_trace_state() == _TOP_LEVEL_TRACE else "xla"
        key = function, structure, call_profile, *map(jax.typeof, leaves), *static_arguments.items()
        build = partial(_wrap_in_jit, function, static_arguments, call_profile)
        return _get_cached(key, build)(*arguments)

    return call_function


def _wrap_in_jit(
    function: Callable[..., object],
    static_arguments: dict[str, Hashable],
    profile: Profile,
    donate_argnums: tuple[int, ...] = (),
) -> jax.stages.Wrapped:
    def call_function(*arguments: object) -> object:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **static_arguments)

    call_function.__name__ = function.__name__
    options = COMPILER_OPTIONS[profile].get(get_platform())
    return jax.jit(call_function, donate_argnums=donate_argnums, compiler_options=options)


def _get_cached(key: Hashable, build: Callable[[], Result]) -> Result:
    key = key, get_devices()[0], jax.enable_x64.value
    with _cache_lock:
        if key not in _cache:
            _cache[key] = build()
            if len(_cache) > MAX_CACHED_PROGRAMS:
                _cache.popitem(last=False)
        _cache.move_to_end(key)
        return cast(Result, _cache[key])
