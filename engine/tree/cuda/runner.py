"""Running passes on the fast path. Nothing here waits for the GPU until a pass's result is asked for."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from turnout.engine.batching.passes import Pass
from turnout.engine.batching.plan import whole_pass
from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone, checked_read
from turnout.engine.tree.cuda.layout import Layout, Shape, buffer_size, cheapest, lay_out, needed
from turnout.engine.tree.cuda.modules import speed_up
from turnout.engine.tree.pools import Pools
from turnout.heads.segments import Segment

Step = Callable[[], object]  # Runs the pass that is in the input buffer, and leaves its result in the output.
ANY_ADAPTER = "*"


class FastRunner:
    """Replays a CUDA graph for each pass. A pass that fits no captured shape launches the same kernels one by one.

    So does a pass that computes an image's tokens. Text that follows a cached image has a graph like any other.

    Making one puts the kernels into the backbone. Closing `undo` takes them out again.
    """

    overlaps = True

    def __init__(self, backbone: Backbone, pools: Pools, undo: ExitStack) -> None:
        self.backbone = backbone
        self.pools = pools
        self.description = "Triton kernels"
        self.shapes: list[Shape] = []  # Those that have a graph.
        tails = [example for (_, name), example in backbone.footprint.states.items() if name == "tail"]
        self.taps = len(tails[0]) + 1 if tails else 0  # The length of the recurrent layers' convolution.
        self._slot = speed_up(backbone, undo)
        self._graphs: dict[tuple[Variant, Shape], Step] = {}

    @torch.inference_mode()
    def capture(self, variants: Iterable[Variant], shapes: list[Shape], record: Callable[[Step], Step]) -> None:
        """Captures a graph for each variant and shape. They all share one input buffer and one output.

        `record` turns a step into one that replays it. `shapes` are in order of size.
        """
        backbone = self.backbone
        graphs: dict[tuple[Variant, Shape], Step] = {}
        size = max(buffer_size(shape, self.taps, self.pools.token_slots) for shape in shapes)
        self._input = torch.zeros(size, dtype=torch.int64, device=backbone.device)
        width = backbone.decoder.config.hidden_size
        self._output = torch.empty(shapes[-1].rows, width, dtype=backbone.dtype, device=backbone.device)
        blank = whole_pass([Segment([0], None, [(0, 1)])], backbone.recurrent)
        one_variant_for_each_key = {self._graph_key(variant): variant for variant in variants}
        for key, variant in one_variant_for_each_key.items():
            self._select_adapter(variant)
            backbone.select(variant)
            for shape in reversed(shapes):  # The largest first, so that the others reuse its memory.
                self._load(lay_out(blank, shape, self.taps))
                graphs[key, shape] = record(partial(self._step, shape))
        self._graphs, self.shapes = graphs, shapes
        self.description = f"Triton kernels in {len(graphs)} CUDA graphs"

    def drop_graphs(self, reason: str) -> None:
        self._graphs, self.shapes = {}, []
        self.description = f"Triton kernels without CUDA graphs ({reason})"

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        self._select_adapter(variant)
        if not batch.view_parts and (shape := cheapest(self.shapes, batch)):
            self._load(lay_out(batch, shape, self.taps))
            self._graphs[self._graph_key(variant), shape]()
            hidden = self._output[: shape.rows]
        else:
            self.backbone.select(variant)
            shape = needed(batch)
            hidden = self._hidden(self._upload(lay_out(batch, shape, self.taps)), shape, batch)
        return self._start_reading(hidden, batch)

    def _start_reading(self, hidden: Tensor, batch: Pass) -> Callable[[], Tensor]:
        """Queues `checked_read` and its copy to the host, and returns the function that waits for those."""
        rows, outputs = self._upload(torch.stack([batch.read_rows, batch.read_outputs]))
        sums = checked_read(hidden, replace(batch, read_rows=rows, read_outputs=outputs)).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if hidden.is_cuda else None

        def wait() -> Tensor:
            if copied:
                copied.synchronize()
            return sums

        return wait

    def _select_adapter(self, variant: Variant) -> None:
        if self._slot:
            self._slot.select(variant.adapter)

    def _graph_key(self, variant: Variant) -> Variant:
        """Variants of one depth that take their adapter from the slot all run the same graphs."""
        return replace(variant, adapter=ANY_ADAPTER) if self._slot and variant.adapter else variant

    def _step(self, shape: Shape) -> None:
        self._output[: shape.rows] = self._hidden(self._input, shape)

    def _hidden(self, buffer: Tensor, shape: Shape, batch: Pass | None = None) -> Tensor:
        """[the shape's rows, width] for the pass that `buffer` holds. It reads and writes the pools.

        `batch` is that same pass, and is needed only for its images.
        """
        layout = Layout(buffer, shape, self.taps, self.pools)
        inputs = {"input_ids": layout["tokens"][None], "position_ids": layout["positions"][None]}
        if batch and batch.view_parts:
            inputs = self.backbone.with_images(batch, **inputs)
        return self.backbone.decoder(**inputs, use_cache=False, tree=layout).last_hidden_state[0]

    def _load(self, buffer: Tensor) -> None:
        self._input[: len(buffer)] = self._upload(buffer)

    def _upload(self, tensor: Tensor) -> Tensor:
        """From pinned memory, the copy joins the queue and the host goes on."""
        device = self.backbone.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def graph_recorder(device: torch.device) -> Callable[[Step], Step]:
    """A `record` for `FastRunner.capture`. Its graphs share their memory, so only one may run at a time."""
    if device.type != "cuda":  # In Triton's interpreter, a step that is simply run again stands in for its graph.
        return lambda step: step
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Kernels are compiled and tuned on their first use, which a capture does not allow.
        # Other threads may use CUDA meanwhile: on a reload, the old engine goes on serving.
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            step()
        return graph.replay

    return record
