"""The hidden states that the `set` head is trained on."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from turnout.engine.batching.plan import whole_pass
from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone, means
from turnout.heads.segments import Segment
from turnout.training.fitting.batches import Pack, by_tokens
from turnout.training.fitting.lora import PASS_TOKENS, mixed_precision
from turnout.training.fitting.rendered import Rendered


@dataclass(frozen=True)
class Features:
    """Some of the rows of `data`, at one depth."""

    data: Rendered
    rows: list[int]
    values: Tensor  # [rows, features]

    def only(self, places: Tensor) -> "Features":
        return Features(self.data, [self.rows[place] for place in places.tolist()], self.values[places])


def read_cases(
    backbone: Backbone, data: Rendered, packs: Sequence[Pack], depths: list[int], title: str | None = None
) -> list[Features]:
    """One for each depth."""
    passes = [data.rows_of(cases) for cases in by_tokens(packs, PASS_TOKENS)]
    parts = [
        _read(backbone, data.segments_of(rows), depths).view(len(depths), len(rows), -1)
        for rows in tqdm(passes, title, unit="pass", disable=title is None)
    ]
    return [Features(data, [row for rows in passes for row in rows], values) for values in torch.cat(parts, dim=1)]


def read_options(backbone: Backbone, options: Sequence[Segment], depths: list[int]) -> Tensor:
    """[depths, options, width]"""
    passes = by_tokens([Pack([n], len(segment.tokens)) for n, segment in enumerate(options)], PASS_TOKENS)
    return torch.cat([_read(backbone, [options[n] for n in chosen], depths) for chosen in passes], dim=1)


@torch.no_grad()
def _read(backbone: Backbone, segments: list[Segment], depths: list[int]) -> Tensor:
    """[depths, reads, width] from one pass. A shallower depth is that layer's output under the final norm."""
    backbone.select(Variant(depth=depths[-1]))
    batch, inner = whole_pass(segments, backbone.recurrent), list[Tensor]()

    def tap(_: nn.Module, __: object, output: Tensor) -> None:
        inner.append(backbone.decoder.norm(output[0]))

    with ExitStack() as hooks, mixed_precision(backbone):
        for depth in depths[:-1]:
            hooks.enter_context(backbone.layers[depth - 1].register_forward_hook(tap))
        final = backbone.hidden(batch)
    return torch.stack([means(hidden, batch, segments) for hidden in (*inner, final)]).cpu()
