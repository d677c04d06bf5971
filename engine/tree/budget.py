"""How one memory budget is divided between the caches."""

from dataclasses import dataclass

import torch

from turnout.engine.batching.cache import BLOCK_TOKENS
from turnout.engine.batching.scheduler import STATES_PER_RESERVATION
from turnout.engine.tree.pools import Footprint
from turnout.heads.errors import LoadError

GIB = 1 << 30
RESULTS_SHARE = 1 / 16
STATES_SHARE = 1 / 2  # Of what is left once the longest request has its room.
SPARE_PAGES = 8  # Each segment on a path may end in a part-filled page.


@dataclass(frozen=True)
class Budget:
    total_bytes: int
    result_bytes: int
    pages: int
    states: int


def divide(cache_gib: float | None, footprint: Footprint, max_tokens: int, device: torch.device) -> Budget:
    """The cache always has room for the longest request, whose chunks live there between passes."""
    pages = max_tokens // BLOCK_TOKENS + SPARE_PAGES
    states = STATES_PER_RESERVATION if footprint.states else 0
    needed = (pages + 1) * footprint.page_bytes + (states + 1) * footprint.state_bytes
    least = needed / (1 - RESULTS_SHARE)
    if cache_gib is None:
        total = max(least, torch.cuda.mem_get_info(device)[0] / 3 if device.type == "cuda" else GIB / 2)
    elif (total := cache_gib * GIB) < least:
        raise LoadError(
            f"A cache of {cache_gib:g} GiB cannot hold a request of {max_tokens:,} tokens, which needs "
            f"{least / GIB:.3g} GiB. Raise --cache-gib or lower --max-tokens."
        )
    spare = (total - least) * (1 - RESULTS_SHARE)
    if footprint.states:
        states += int(spare * STATES_SHARE / footprint.state_bytes)
        spare *= 1 - STATES_SHARE
    if footprint.tokens:
        pages += int(spare / footprint.page_bytes)
    return Budget(int(total), int(total * RESULTS_SHARE), pages, states)
