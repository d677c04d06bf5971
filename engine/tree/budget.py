"""How one memory budget is divided between the caches."""

from dataclasses import dataclass

import torch

from turnout.engine.batching.cache import BLOCK_TOKENS
from turnout.engine.batching.scheduler import STATES_PER_RESERVATION
from turnout.engine.models.room import free_bytes
from turnout.engine.tree.pools import Footprint
from turnout.heads.errors import LoadError

GIB = 1 << 30
DEFAULT_CPU_BYTES = GIB / 2
DEFAULT_GPU_SHARE = 1 / 3  # Of what is free once the weights are loaded.
RESULTS_SHARE = 1 / 16  # Of the whole. The rest is the prefix cache's pools.
IMAGES_SHARE = 1 / 16  # Of the whole, for a model with a vision tower, as far as the longest request leaves room.
STATES_SHARE = 1 / 2  # Of what is left in the pools once the longest request has its room.
SPARE_PAGES = 8  # Each segment on a path may end in a part-filled page.


@dataclass(frozen=True)
class Budget:
    total_bytes: int
    result_bytes: int  # For the cache of finished vectors.
    pages: int  # Each holds the attention keys and values of one block.
    states: int  # Each holds the recurrent layers' state at the end of one block.
    image_bytes: int = 0  # For the cache of the vision tower's outputs.


def divide(
    cache_gib: float | None, footprint: Footprint, max_tokens: int, device: torch.device, has_tower: bool = False
) -> Budget:
    """The prefix cache always has room for the longest request, whose parts live there between passes."""
    pages = max_tokens // BLOCK_TOKENS + SPARE_PAGES
    states = STATES_PER_RESERVATION if footprint.states else 0
    # Each pool has one more place, which is never lent.
    least_pool_bytes = (pages + 1) * footprint.page_bytes + (states + 1) * footprint.state_bytes
    least_bytes = least_pool_bytes / (1 - RESULTS_SHARE)
    images_share = IMAGES_SHARE if has_tower else 0
    if cache_gib is None:
        total_bytes = max(least_bytes / (1 - images_share), _default_bytes(device))
    else:
        total_bytes = cache_gib * GIB
    if total_bytes < least_bytes:
        raise LoadError(
            f"A cache of {cache_gib:g} GiB cannot hold a request of {max_tokens:,} tokens, which needs "
            f"{least_bytes / GIB:.3g} GiB. Raise --cache-gib or lower --max-tokens."
        )
    spare_bytes = (total_bytes - least_bytes) * (1 - RESULTS_SHARE)
    image_bytes = min(total_bytes * images_share, spare_bytes)
    spare_bytes -= image_bytes
    if footprint.states:
        states += int(spare_bytes * STATES_SHARE / footprint.state_bytes)
        spare_bytes *= 1 - STATES_SHARE
    if footprint.tokens:
        pages += int(spare_bytes / footprint.page_bytes)
    return Budget(int(total_bytes), int(total_bytes * RESULTS_SHARE), pages, states, int(image_bytes))


def _default_bytes(device: torch.device) -> float:
    return free_bytes(device) * DEFAULT_GPU_SHARE if device.type == "cuda" else DEFAULT_CPU_BYTES
