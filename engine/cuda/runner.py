"""Running passes on the fast path. Nothing here waits for the GPU until a pass's result is asked for."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from turnout.engine.backbone import Backbone, checked_read
from turnout.engine.cuda.layout import Layout, Shape, buffer_size, lay_out, needed
from turnout.engine.interface import Variant
from turnout.engine.passes import Pass
from turnout.engine.plan import whole_pass
from turnout.engine.pools import Pools
from turnout.heads.segments import Segment

Step = Callable[[], object]


class FastRunner:
    """A pass that fits no captured shape runs the same kernels one by one."""

    overlaps = True

    def __init__(self, backbone: Backbone, pools: Pools) -> None:
        self.backbone, self.pools = backbone, pools
        self.description = "Triton kernels"
        tails = [example for (_, name), example in backbone.footprint.states.items() if name == "tail"]
        self._taps = len(tails[0]) + 1 if tails else 0
        self._graphs: dict[Variant, dict[Shape, Step]] = {}

    @torch.inference_mode()
    def capture(self, variants: Iterable[Variant], shapes: list[Shape], record: Callable[[Step], Step]) -> None:
        """`record` turns a step into one that replays it. All graphs share one input and one output."""
        backbone, graphs = self.backbone, dict[Variant, dict[Shape, Step]]()
        size = max(buffer_size(shape, self._taps, self.pools.token_slots) for shape in shapes)
        self._input = torch.zeros(size, dtype=torch.int64, device=backbone.device)
        width = backbone.decoder.config.hidden_size
        self._output = torch.empty(shapes[-1].rows, width, dtype=backbone.dtype, device=backbone.device)
        blank = whole_pass([Segment([0], None, [(0, 1)])], backbone.recurrent)
        for variant in variants:
            backbone.select(variant)
            for shape in reversed(shapes):  # The largest first, so that the others reuse its memory.
                self._load(lay_out(blank, shape, self._taps))
                graphs.setdefault(variant, {})[shape] = record(partial(self._step, shape))
        self._graphs, self._shapes = graphs, shapes
        self.description = f"Triton kernels in {len(graphs) * len(shapes)} CUDA graphs"

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        least = needed(batch)
        shape = next((shape for shape in self._shapes if shape.holds(least)), None) if self._graphs else None
        if shape:
            self._load(lay_out(batch, shape, self._taps))
            self._graphs[variant][shape]()
            hidden = self._output[: shape.rows]
        else:
            self.backbone.select(variant)
            hidden = self._hidden(self._upload(lay_out(batch, least, self._taps)), least)
        rows, outputs = self._upload(torch.stack([batch.read_rows, batch.read_outputs]))
        sums = checked_read(hidden, replace(batch, read_rows=rows, read_outputs=outputs)).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if hidden.is_cuda else None

        def wait() -> Tensor:
            if copied:
                copied.synchronize()
            return sums

        return wait

    def _step(self, shape: Shape) -> None:
        self._output[: shape.rows] = self._hidden(self._input, shape)

    def _hidden(self, buffer: Tensor, shape: Shape) -> Tensor:
        layout = Layout(buffer, shape, self._taps, self.pools)
        tokens, positions = layout["tokens"][None], layout["positions"][None]
        return self.backbone.decoder(input_ids=tokens, position_ids=positions, use_cache=False, tree=layout)[0][0]

    def _load(self, buffer: Tensor) -> None:
        self._input[: len(buffer)] = self._upload(buffer)

    def _upload(self, tensor: Tensor) -> Tensor:
        """From pinned memory, the copy joins the queue and the host goes on."""
        device = self.backbone.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def graph_recorder() -> Callable[[Step], Step]:
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Kernels are compiled and tuned on their first use, which a capture does not allow.
        # Thread-local, since on a reload the old engine goes on serving meanwhile.
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            step()
        return graph.replay

    return record
