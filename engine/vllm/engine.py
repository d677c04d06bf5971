"""Segments on vLLM. Each one that is read becomes a prompt, and vLLM's prefix cache does the sharing."""

import asyncio
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm import AsyncEngineArgs, PoolingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from turnout.engine.batching.progress import Progress
from turnout.engine.interface import CLOSED, NOT_FINITE, Admissions, Counters, Variant, fail, settle
from turnout.engine.results import ResultCache, result_key
from turnout.heads.errors import NotFinite, TurnoutError
from turnout.heads.formats.format import OutputRows
from turnout.heads.segments import Segment

T = TypeVar("T")
RESULT_BYTES = 256 << 20
MATCH_TOKENS = 16  # vLLM finds a cached prefix in steps of this.
# For any prompt to finish while some are waiting. vLLM shows no progress within a prompt, and a CPU may need minutes.
PATIENCE_S = {"cuda": 60, "cpu": 600}
SHUTDOWN_S = 30
RETRY_S = 1


class VllmEngine:
    """One event loop, in a thread of its own, talks to vLLM's processes."""

    def __init__(
        self,
        arguments: AsyncEngineArgs,
        adapters: Mapping[Variant, LoRARequest],
        output_rows: OutputRows,
        recurrent: bool,
        max_queue: int,
        counters: Counters,
    ) -> None:
        self.output_rows, self.counters = output_rows, counters
        self.results, self.admissions = ResultCache(RESULT_BYTES), Admissions(max_queue)
        self._adapters, self._recurrent, self._task = adapters, recurrent, arguments.pooler_config.task
        self._loop, self._closed = asyncio.new_event_loop(), False
        self._progress = Progress(PATIENCE_S["cuda" if torch.cuda.is_available() else "cpu"])
        self._prompts = 0  # Those that vLLM has been sent, and has not answered.
        self._trial: asyncio.Task[None] | None = None
        self._failing = False  # Whether even a prompt of one token fails.
        self._thread = threading.Thread(target=self._run_loop, name="turnout-vllm", daemon=True)
        self._thread.start()

        async def start() -> AsyncLLM:
            return AsyncLLM.from_engine_args(arguments)

        try:
            self._llm: Any = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise
        config = self._llm.model_config
        self.max_positions: int = config.max_model_len
        self.facts = {"engine": "vllm", "dtype": str(config.dtype).removeprefix("torch.")}
        self.facts |= {"quantisation": config.quantization} if config.quantization else {}

    @property
    def alive(self) -> bool:
        llm = self._llm
        running = self._thread.is_alive() and not (self._closed or llm is None or llm.errored)
        return running and not (self._failing or self._progress.stalled)

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        future: Future[T] = Future()
        self.admissions.admit(future)
        job = asyncio.run_coroutine_threadsafe(self._answer(variant, segments, finish, future), self._loop)
        future.add_done_callback(lambda done: done.cancelled() and job.cancel())
        return future

    def close(self) -> None:
        async def stop() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0)
            self._llm.shutdown()
            self._llm = None  # Left until the interpreter exits, its finaliser fails noisily.

        if not self._closed:
            self._closed = True
            self.admissions.close(CLOSED)
            wait([asyncio.run_coroutine_threadsafe(stop(), self._loop)], SHUTDOWN_S)
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_loop(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            self.admissions.close("The engine has stopped. The log says why.")

    async def _answer(
        self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T], future: Future[T]
    ) -> None:
        try:
            vectors = await self._vectors(variant, segments)
        except (Exception, asyncio.CancelledError) as error:
            unknown = TurnoutError(f"vLLM did not answer ({type(error).__name__}).")
            fail(future, error if isinstance(error, TurnoutError) else unknown)
            if not self._closed and (self._trial is None or self._trial.done()):
                self._trial = asyncio.create_task(self._try_until_it_answers(variant))
            return
        with torch.inference_mode():
            settle(future, partial(finish, vectors))

    async def _try_until_it_answers(self, variant: Variant) -> None:
        """A job that failed, or whose caller gave up, leaves open whether vLLM still works. One token settles that."""
        while not self._llm.errored:
            try:
                await self._read(variant, Segment([0], None, [(0, 1)]))
            except Exception:
                self._failing = True
                await asyncio.sleep(RETRY_S)
            else:
                self._failing = False
                return

    async def _vectors(self, variant: Variant, segments: Sequence[Segment]) -> list[Tensor]:
        keys = [result_key(variant, segment) for segment in segments]
        vectors: dict[Any, Any] = {key: self.results.get(key) for key in keys}
        wanted = {key: segment for key, segment in zip(keys, segments, strict=True) if vectors[key] is None}
        self.counters.cached_results += len(vectors) - len(wanted)
        parents = Counter(segment.parent for segment in wanted.values() if segment.parent)

        async def compute(key: Any) -> None:
            vectors[key] = await self._read(variant, wanted[key])
            self.results.put(key, vectors[key])

        # Trunks go first. A hybrid shares nothing within a batch, so even one that nobody reads is sent ahead.
        trunks = [key for key, segment in wanted.items() if segment in parents]
        unread = [p for p, count in parents.items() if count > 1 and not p.reads and len(p.tokens) >= 2 * MATCH_TOKENS]
        await asyncio.gather(
            *map(compute, trunks), *(self._encode(variant, p, True) for p in unread if self._recurrent)
        )
        await asyncio.gather(*(compute(key) for key in wanted if vectors[key] is None))
        return [vectors[key] for key in keys]

    async def _read(self, variant: Variant, segment: Segment) -> Tensor:
        # vLLM returns no rows for tokens that it found in its cache. If those were needed, the prompt goes again.
        needed = len(segment.tokens) - min(start for start, _ in segment.reads)
        hidden = await self._encode(variant, segment, needed == 1 or segment.end - needed >= MATCH_TOKENS)
        if len(hidden) < needed:
            hidden = await self._encode(variant, segment, False)
        shift = len(hidden) - len(segment.tokens)
        if len(hidden) < needed:
            raise TurnoutError(f"vLLM returned {len(hidden):,} hidden states where {needed:,} were needed.")
        vectors = torch.stack([hidden[start + shift : stop + shift].float().mean(0) for start, stop in segment.reads])
        if not vectors.isfinite().all():
            raise NotFinite(NOT_FINITE)
        return vectors

    async def _encode(self, variant: Variant, segment: Segment, use_cache: bool) -> Tensor:
        """The last rows of the hidden states along `segment`'s path."""
        options = PoolingParams(task=self._task, use_activation=False, skip_reading_prefix_cache=not use_cache)
        prompt, started = {"prompt_token_ids": segment.path().tolist()}, time.perf_counter()
        outputs = self._llm.encode(prompt, options, uuid.uuid4().hex, self._adapters.get(variant))
        self._prompts += 1
        self._progress.begin()
        try:
            *_, output = [output async for output in outputs]
        finally:
            self._prompts -= 1
        # Only an answer stops the clock. A prompt that is given up does not, or impatient callers would hide a stall.
        if self._prompts:
            self._progress.step()
        else:
            self._progress.rest()
        self.counters.model_s += time.perf_counter() - started
        self.counters.cached_tokens += output.num_cached_tokens
        self.counters.tokens += segment.end - output.num_cached_tokens
        return torch.atleast_2d(output.outputs.data)
