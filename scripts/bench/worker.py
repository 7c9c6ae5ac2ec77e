"""Time one Python sampler on request: python -m bench.worker NAME DATA N P S FAMILY.

DATA contains y and then each column of X, in float64. For each line "effort seed" on standard
input, the reply is "seconds compile_seconds pip_1 ... pip_p". bglr.R uses the same protocol.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from bench import baselines
from bench.processes import ACCELERATOR_ENVIRONMENT_VARIABLE

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


def load_sampler(name: str, events: list[str]) -> Callable[..., np.ndarray]:
    """Return the sampler of this name; JAX reports each compilation to `events`."""
    if name in baselines.SAMPLERS:
        return baselines.SAMPLERS[name]
    import jax

    from bench import library_sampler, numpyro_models

    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    module = numpyro_models if name.startswith("numpyro") else library_sampler
    return partial(module.run_sampler, name)


def time_sampler(call: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """Return the seconds and the result of `call`. On a CPU, the time is summed over threads."""
    clock = (
        time.perf_counter if ACCELERATOR_ENVIRONMENT_VARIABLE in os.environ else time.process_time
    )
    start = clock()
    pip = call()
    return clock() - start, pip


def serve_requests(name: str, path: str, n: str, p: str, s: str, family: str) -> None:
    """Reply to requests until standard input closes."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a sampler's output must not be parsed as a reply
    data = np.fromfile(path).reshape(int(p) + 1, int(n))
    events: list[str] = []
    sampler = load_sampler(name, events)
    for request_index, request in enumerate(sys.stdin):
        effort, seed = float(request.split()[0]), int(request.split()[1])
        # Baselines start from the empty model, so permute the columns to decorrelate the seeds.
        order = np.random.default_rng(seed).permutation(int(p))
        if name not in baselines.SAMPLERS:
            order.sort()
        X = np.ascontiguousarray(data[1 + order].T)
        call = partial(sampler, X, data[0], float(s), family, effort, seed)
        events.clear()
        first_seconds, pip = time_sampler(call)
        seconds = (
            time_sampler(call)[0]
            if request_index == 0 or COMPILATION_EVENT in events
            else first_seconds
        )
        compile_seconds = max(first_seconds - seconds, 0.0) if COMPILATION_EVENT in events else 0.0
        print(seconds, compile_seconds, *pip[np.argsort(order)].tolist(), file=replies, flush=True)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
