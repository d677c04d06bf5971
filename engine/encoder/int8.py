"""A BERT-like encoder in int8, as one graph on ONNX Runtime.

A short text's pass is a few hundred small operations. Torch spends longer calling them from Python than computing
them, and takes the interpreter's lock back after each. Here a pass is one call, during which the server runs freely.

Each token's row has a scale of its own, and the integer products are exact, so a text's vectors do not depend on the
texts that share its pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.engine.encoder.fused import position_bias_of
from turnout.engine.encoder.stock import path_of_layers
from turnout.heads.bases.encoder import first_position
from turnout.heads.segments import Segment, Span

Rows = NDArray[np.float32]  # [rows, width]

# A *run* is one call of the graph. Its attention pads every sequence to the longest, so a much shorter one starts
# another run, unless all are so short that their attention costs less than a further call.
MOST_PADDING_RATIO, ALWAYS_PADDED_LENGTH = 1.25, 32
RUN_ROWS_PER_THREAD = 256  # With more, the activations fall out of a core's own cache.
# In multiplications: about 10 ms on one core. Threads wait for each other after every operation, so one that shares
# its core with the HTTP server holds up them all. A run that is smaller than this leaves half of the cores alone.
SMALL_RUN_WORK = 3e9
LEAST_SMALL_RUN_ROWS = 32  # A model so large that a small run has fewer rows is not worth a second copy of its weights.
MOST_SMALL_RUN_THREADS = 4


class Int8Stack:
    """All the layers of `model`, which is in float32 on the CPU. It keeps only the model's embeddings."""

    description = "int8 layers on ONNX Runtime"

    def __init__(self, model: Any, window: int) -> None:
        from turnout.engine.encoder.int8_graph import GraphWriter
        from turnout.heads.onnx_graph import start_session

        embeddings, first = model.embeddings, first_position(model.config)
        self._by_token = embeddings.word_embeddings.weight.numpy()
        self._by_position = embeddings.position_embeddings.weight[first : first + window].numpy()
        if hasattr(embeddings, "token_type_embeddings"):  # Every token is of the first type.
            self._by_position = self._by_position + embeddings.token_type_embeddings.weight[0].numpy()
        bias = position_bias_of(model, window)
        self._position_bias = None if bias is None else bias.numpy()

        layers = model.get_submodule(path_of_layers(model))
        serialised = GraphWriter(model.config, has_position_bias=bias is not None).write(embeddings.LayerNorm, layers)
        threads = torch.get_num_threads()
        self._run_rows = RUN_ROWS_PER_THREAD * threads
        self._session = self._session_for_small_runs = start_session(serialised, threads)
        self._small_run_rows = SMALL_RUN_WORK / sum(weight.numel() for weight in layers.parameters())
        if threads > 1 and self._small_run_rows >= LEAST_SMALL_RUN_ROWS:
            self._session_for_small_runs = start_session(serialised, min(threads // 2, MOST_SMALL_RUN_THREADS))

    def means(self, segments: Sequence[Segment], note_progress: Callable[[], None]) -> Tensor:
        """All the segments' reads in order, [reads, width]."""
        hidden_of: dict[Segment, Rows] = {}
        for run in _runs(segments, self._run_rows):
            note_progress()
            hidden, start = self._hidden(run), 0
            for segment in run:
                hidden_of[segment] = hidden[start : start + len(segment.tokens)]
                start += len(segment.tokens)
        means = [_mean(hidden_of[segment], span) for segment in segments for span in segment.reads]
        return torch.from_numpy(np.array(means))

    def _hidden(self, run: Sequence[Segment]) -> Rows:
        """The rows of one segment after another's. The first is the longest."""
        tokens = np.frombuffer(b"".join(segment.tokens for segment in run), np.int64)
        lengths = np.array([len(segment.tokens) for segment in run], np.int32)
        longest = int(lengths[0])
        is_token = np.arange(longest) < lengths[:, None]
        place_of_row = is_token.ravel().nonzero()[0]
        inputs = {
            "embedded": self._by_token[tokens] + self._by_position[place_of_row % longest],
            "lengths": lengths,
            "row_of_place": is_token.cumsum().reshape(is_token.shape) - 1,  # Padding repeats a sequence's last row.
            "place_of_row": place_of_row,
        }
        if self._position_bias is not None:
            inputs["position_bias"] = np.ascontiguousarray(self._position_bias[None, :, :longest, :longest])
        session = self._session_for_small_runs if len(tokens) <= self._small_run_rows else self._session
        return session.run(None, inputs)[0]


def _runs(segments: Sequence[Segment], enough_rows: int) -> list[list[Segment]]:
    """The segments of each run, longest first."""
    runs: list[list[Segment]] = []
    rows = 0
    for segment in sorted(segments, key=lambda segment: -len(segment.tokens)):
        most_padded_length = max(MOST_PADDING_RATIO * len(segment.tokens), ALWAYS_PADDED_LENGTH)
        if not runs or rows >= enough_rows or len(runs[-1][0].tokens) > most_padded_length:
            runs.append([])
            rows = 0
        runs[-1].append(segment)
        rows += len(segment.tokens)
    return runs


def _mean(hidden: Rows, span: Span) -> Rows:
    start, stop = span
    return hidden[start] if stop - start == 1 else np.add.reduce(hidden[start:stop]) / (stop - start)
