"""Several instances of one environment, driven side by side."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from act.envs import Env, open_env

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class EnvPool:
    """`map` is `Executor.map` over one thread an environment."""

    envs: list[Env]
    map: Callable[..., Iterator[Any]]

    def each(self, work: Callable[[Env, T], R], items: Iterable[T]) -> Iterator[R]:
        """Each item's result, in order, worked out in whichever environment is free."""
        free: SimpleQueue[Env] = SimpleQueue()
        for env in self.envs:
            free.put(env)

        def borrowing(item: T) -> R:
            env = free.get_nowait()
            try:
                return work(env, item)
            finally:
                free.put(env)

        return self.map(borrowing, items)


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
