"""Segments on vLLM. Each one that is read becomes a prompt, and vLLM's prefix cache does the sharing."""

import asyncio
import threading
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm import AsyncEngineArgs, PoolingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from turnout.engine.admissions import CLOSED, CRASHED
from turnout.engine.bookkeeping import Bookkeeping, Submission
from turnout.engine.futures import fail
from turnout.engine.interface import NOT_FINITE, Variant
from turnout.heads.errors import NotFinite, TurnoutError
from turnout.heads.formats.format import OutputRows
from turnout.heads.segments import Segment

T = TypeVar("T")
RESULT_BYTES = 256 << 20
MATCH_TOKENS = 16  # vLLM finds a cached prefix in steps of this.
# For any prompt to finish while some are waiting. vLLM shows no progress within a prompt, and a CPU may need minutes.
PATIENCE_S = {"cuda": 60, "cpu": 600}
# vLLM's pooling tasks. An engine has just one, which settles the hidden states that it returns for a prompt.
LAST_TOKEN_TASK = "embed"
EVERY_TOKEN_TASK = "token_embed"
SHUTDOWN_S = 30
RETRY_S = 1


class VllmEngine(Bookkeeping):
    """An `Engine`. One event loop, in a thread of its own, talks to vLLM's processes."""

    def __init__(
        self,
        arguments: AsyncEngineArgs,
        adapters: Mapping[Variant, LoRARequest],
        output_rows: OutputRows,
        recurrent: bool,
        max_queue: int,
    ) -> None:
        patience_s = PATIENCE_S["cuda" if torch.cuda.is_available() else "cpu"]
        super().__init__(result_bytes=RESULT_BYTES, max_queue=max_queue, patience_s=patience_s)
        self._output_rows = output_rows
        self._adapters = adapters
        self._recurrent = recurrent
        self._pooling_task = arguments.pooler_config.task
        self._open_prompts = 0  # Those that vLLM has been sent, and has not answered.
        self._probe: asyncio.Task[None] | None = None
        self._loop = asyncio.new_event_loop()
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
        self.width: int = config.get_hidden_size()
        self.max_positions: int = config.max_model_len
        self.facts = {"engine": "vllm", "dtype": str(config.dtype).removeprefix("torch.")}
        if config.quantization:
            self.facts["quantisation"] = config.quantization

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        if self._pooling_task == LAST_TOKEN_TASK and any(_rows_needed(segment) > 1 for segment in segments):
            raise TurnoutError(
                "vLLM was started to return only each prompt's last token, and this job reads other positions. "
                "Use --engine torch, or a format whose `reads_last_only` is false."
            )
        submission = self._look_up(variant, segments, finish)
        future: Future[T] = submission.future
        self._admissions.admit(future)
        job = asyncio.run_coroutine_threadsafe(self._answer(submission), self._loop)
        future.add_done_callback(lambda done: done.cancelled() and job.cancel())
        return future

    def output_rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        return self._output_rows(ids)

    def close(self) -> None:
        async def stop() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0)
            self._llm.shutdown()
            self._llm = None  # Left until the interpreter exits, its finaliser fails noisily.

        if not self._closed:
            self._closed = True
            self._admissions.close(CLOSED)
            wait([asyncio.run_coroutine_threadsafe(stop(), self._loop)], SHUTDOWN_S)
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _has_crashed(self) -> bool:
        llm = self._llm  # `close` may clear it at any moment.
        return llm is None or llm.errored or not self._thread.is_alive()

    def _run_loop(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            self._admissions.close(CRASHED)

    async def _answer(self, submission: Submission) -> None:
        try:
            await self._compute_uncached(submission)
        except (Exception, asyncio.CancelledError) as error:
            unknown = TurnoutError(f"vLLM did not answer ({type(error).__name__}).")
            fail(submission.future, error if isinstance(error, TurnoutError) else unknown)
            if not self._closed and (self._probe is None or self._probe.done()):
                self._probe = asyncio.create_task(self._probe_until_it_answers(submission.variant))
            return
        with torch.inference_mode():
            submission.answer()

    async def _probe_until_it_answers(self, variant: Variant) -> None:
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

    async def _compute_uncached(self, submission: Submission) -> None:
        variant, vectors, uncached = submission.variant, submission.vectors, submission.uncached

        async def compute(key: Hashable) -> None:
            vectors[key] = await self._read(variant, uncached[key])
            self._results.put(key, vectors[key])

        # Parents go first, so that their children find them in vLLM's cache.
        children = Counter(segment.parent for segment in uncached.values() if segment.parent)
        first_round: list[Awaitable[object]] = [compute(key) for key in uncached if uncached[key] in children]
        if self._recurrent:
            # vLLM shares no recurrent state within a batch, so a shared parent goes ahead even if nobody reads it.
            for parent, count in children.items():
                if count > 1 and not parent.reads and len(parent.tokens) >= 2 * MATCH_TOKENS:
                    first_round.append(self._encode(variant, parent, use_cache=True))
        await asyncio.gather(*first_round)
        await asyncio.gather(*(compute(key) for key in uncached if key not in vectors))

    async def _read(self, variant: Variant, segment: Segment) -> Tensor:
        """[reads, width]"""
        # vLLM returns no rows for tokens that it found in its cache. If those were needed, the prompt goes again.
        needed = _rows_needed(segment)
        cache_may_help = needed == 1 or segment.end - needed >= MATCH_TOKENS
        hidden = await self._encode(variant, segment, use_cache=cache_may_help)
        if len(hidden) < needed:
            hidden = await self._encode(variant, segment, use_cache=False)
        if len(hidden) < needed:
            raise TurnoutError(f"vLLM returned {len(hidden):,} hidden states where {needed:,} were needed.")
        shift = len(hidden) - len(segment.tokens)  # From an offset in the segment to a row of `hidden`.
        vectors = torch.stack([hidden[start + shift : stop + shift].float().mean(0) for start, stop in segment.reads])
        if not vectors.isfinite().all():
            raise NotFinite(NOT_FINITE)
        return vectors

    async def _encode(self, variant: Variant, segment: Segment, *, use_cache: bool) -> Tensor:
        """The last rows of the hidden states along `segment`'s path."""
        options = PoolingParams(task=self._pooling_task, use_activation=False, skip_reading_prefix_cache=not use_cache)
        prompt = {"prompt_token_ids": segment.path().tolist()}
        started_at = time.perf_counter()
        outputs = self._llm.encode(prompt, options, uuid.uuid4().hex, self._adapters.get(variant))
        self._open_prompts += 1
        self._watchdog.note_work()
        try:
            *_, output = [output async for output in outputs]
        finally:
            self._open_prompts -= 1
        # Only an answer stops the clock. A prompt that is given up does not, or impatient callers would hide a stall.
        if self._open_prompts:
            self._watchdog.note_progress()
        else:
            self._watchdog.note_idle()
        self._counters.record_computed(
            passes=0,
            tokens=segment.end - output.num_cached_tokens,
            cached_tokens=output.num_cached_tokens,
            model_s=time.perf_counter() - started_at,
        )
        return torch.atleast_2d(output.outputs.data)


def _rows_needed(segment: Segment) -> int:
    """From the first position that is read to the segment's end."""
    return len(segment.tokens) - min(start for start, _ in segment.reads)
