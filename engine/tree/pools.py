"""The memory behind the prefix cache: allocated once, so that its addresses never change."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from turnout.engine.batching.cache import BLOCK_TOKENS

TOUCHED_BYTES = 512 << 20


@dataclass
class Footprint:
    """What each layer keeps, as an example tensor: for one token, or for one recurrent state."""

    tokens: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    states: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    @property
    def page_bytes(self) -> int:
        return BLOCK_TOKENS * sum(example.nbytes for example in self.tokens.values())

    @property
    def state_bytes(self) -> int:
        return sum(example.nbytes for example in self.states.values())


class Pools:
    """One tensor for each (layer, name), with a spare place 0 ahead of the pages or states."""

    def __init__(self, footprint: Footprint, pages: int, states: int) -> None:
        self.token_slots = pages * BLOCK_TOKENS
        self._pools: dict[tuple[int, str], Tensor] = {}
        touched = min(1, TOUCHED_BYTES / (pages * footprint.page_bytes + states * footprint.state_bytes or 1))
        for examples, count, spare in (
            (footprint.tokens, pages * BLOCK_TOKENS, BLOCK_TOKENS),
            (footprint.states, states, 1),
        ):
            for name, example in examples.items():
                # Left empty, so that a CPU commits the memory only as the cache fills. The first places are
                # touched now, or the first requests would spend a tenth of their time in page faults.
                self._pools[name] = torch.empty(
                    spare + count, *example.shape, dtype=example.dtype, device=example.device
                )
                self._pools[name][: spare + int(touched * count)] = 0

    def __getitem__(self, name: tuple[int, str]) -> Tensor:
        return self._pools[name]
