"""Several instances of one environment, driven side by side."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from act.envs import Env, open_env


@dataclass(frozen=True)
class EnvPool:
    """`map` is `Executor.map` over one thread an environment."""

    envs: list[Env]
    map: Callable[..., Iterator[Any]]


@contextmanager
def open_pool(name: str, options: Mapping[str, Any], size: int) -> Iterator[EnvPool]:
    """Opens `size` environments, and closes them all however the block ends."""
    with ExitStack() as stack:
        threads = ThreadPoolExecutor(size)
        # Simulators close first, which releases any thread that waits on one.
        stack.callback(threads.shutdown, cancel_futures=True)
        envs = []
        for _ in range(size):
            envs.append(open_env(name, options))
            stack.callback(envs[-1].close)
        yield EnvPool(envs, threads.map)
