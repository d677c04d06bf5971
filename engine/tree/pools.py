"""The memory behind the prefix cache: allocated once, so that its addresses never change."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from turnout.engine.batching.cache import BLOCK_TOKENS

# A CPU commits memory only when it is first written. This much is written at the start, or the first requests would
# spend a tenth of their time in page faults. The rest is committed as the cache fills.
TOUCHED_BYTES = 512 << 20


@dataclass
class Footprint:
    """What the layers keep, by a layer's number and the tensor's name.

    Each value is an example of the right shape and type: for one token, or for one recurrent state.
    """

    tokens: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    states: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    @property
    def page_bytes(self) -> int:
        return BLOCK_TOKENS * sum(example.nbytes for example in self.tokens.values())

    @property
    def state_bytes(self) -> int:
        return sum(example.nbytes for example in self.states.values())


class Pools:
    """One tensor for each entry of the footprint: [token slots, ...] or [states, ...].

    Page `n` is the BLOCK_TOKENS slots from `n * BLOCK_TOKENS`. Page 0 and state 0 are extra, and hold zeros.
    """

    def __init__(self, footprint: Footprint, pages: int, states: int) -> None:
        self.token_slots = pages * BLOCK_TOKENS
        total_bytes = pages * footprint.page_bytes + states * footprint.state_bytes
        touched_share = TOUCHED_BYTES / max(total_bytes, TOUCHED_BYTES)

        def allocate(example: Tensor, places: int, extra: int) -> Tensor:
            pool = torch.empty(extra + places, *example.shape, dtype=example.dtype, device=example.device)
            pool[: extra + int(touched_share * places)] = 0
            return pool

        self._pools: dict[tuple[int, str], Tensor] = {}
        for name, example in footprint.tokens.items():
            self._pools[name] = allocate(example, self.token_slots, extra=BLOCK_TOKENS)
        for name, example in footprint.states.items():
            self._pools[name] = allocate(example, states, extra=1)

    def __getitem__(self, name: tuple[int, str]) -> Tensor:
        return self._pools[name]
