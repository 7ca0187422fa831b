"""Replays a decoding step as a CUDA graph, so that the GPU does not wait for Python."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from act.inference.decoders import SharedDecoder
from act.models.language_model import LanguageModel

# A capture costs about as much as two plain steps.
_FEWEST_STEPS = 4
# Finished rows ride along until they outnumber the others by this much, since dropping them takes
# a new capture.
_IDLE_PER_RUNNING = 3


class Recorder:
    """One model's captures. They take turns in one pool of memory, which the last one holds."""

    def __init__(self, model: LanguageModel) -> None:
        self._stream = torch.cuda.Stream(model.device)
        self._last: torch.cuda.CUDAGraph | None = None
        # By the number of rows, on which a mixture's choice of kernel depends.
        self.can_capture: dict[int, bool] = {}

    @classmethod
    def of(cls, model: LanguageModel) -> "Recorder | None":
        """None for a recurrent state, which moves in memory at each step, and for 4-bit weights."""
        unfit = model.mixers or getattr(model.causal_lm, "is_quantized", False)
        wanted = model.device.type == "cuda" and os.environ.get("ACT_CUDA_GRAPHS") == "1"
        return cls(model) if wanted and not unfit else None

    def rehearse(self, step: Callable[[], None], rows: int) -> None:
        """Runs `step`. One that reads the device, as some mixtures of experts do, has no graph."""
        before = torch.cuda.get_sync_debug_mode()
        with self._aside(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waited = any("called a synchronizing" in str(one.message) for one in caught)
        self.can_capture[rows] = not waited

    def capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        with suppress(torch.OutOfMemoryError):
            return self._capture(step)
        # During a capture, the allocator cannot give back the memory that it has cached.
        torch.cuda.empty_cache()
        return self._capture(step)

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would also wait for the device, and empty the allocator's cache.
        graph, pool = torch.cuda.CUDAGraph(), self._last.pool() if self._last else None
        with self._aside():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._last = graph
        return graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)


class GraphDecoder:
    """Drives a `SharedDecoder` with a static cache, and captures its step once for each shape."""

    def __init__(self, inner: SharedDecoder, recorder: Recorder, steps: int) -> None:
        self._inner, self._recorder, self._steps_left = inner, recorder, steps
        self.logits = inner.logits
        self._graph: torch.cuda.CUDAGraph | None = None
        self._tokens = self.logits.new_zeros(len(self.logits), dtype=torch.int64)
        self._rows = list(range(len(self.logits)))
        self._index = inner.model.tensor(self._rows)

    def advance(self, tokens: Tensor) -> None:
        inner, recorder, rows = self._inner, self._recorder, len(self._tokens)
        self._tokens.index_copy_(0, self._index, tokens)
        if inner.reserve(self._steps_left):
            self._graph = None
        if rows not in recorder.can_capture:
            recorder.rehearse(self._step, rows)
        elif self._graph or (recorder.can_capture[rows] and self._steps_left >= _FEWEST_STEPS):
            self._graph = self._graph or recorder.capture(self._step)
            self._graph.replay()
        else:
            self._step()
        self._steps_left -= 1
        self.logits = inner.logits.index_select(0, self._index)

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]
        if len(self._tokens) > (1 + _IDLE_PER_RUNNING) * len(rows):
            self._inner.keep(self._rows)
            self._tokens, self._graph = self._tokens[: len(rows)], None
            self._rows = list(range(len(rows)))
        self._index = self._inner.model.tensor(self._rows)

    def _step(self) -> None:
        self._inner.step(self._tokens)
