"""Ways to stall or break a real engine from inside its model."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import torch

from turnout.engine.interface import Variant
from turnout.heads.segments import Segment


@contextmanager
def paused(engine, first=None):
    """Holds the engine inside a pass, so that all that is submitted meanwhile waits together."""
    entered, release = threading.Event(), threading.Event()

    def hold(*_):
        entered.set()
        release.wait(60)

    with engine.backbone.decoder.register_forward_pre_hook(hold):
        future = engine.submit(Variant(), [first or Segment([7], None, [(0, 1)])], lambda vectors: vectors)
        assert entered.wait(60)
        try:
            yield future
        finally:
            release.set()


def poison_with_nan(token):
    return lambda _, inputs, output: output.masked_fill((inputs[0] == token)[..., None], torch.nan)


def poison_with_huge_allocation(token):
    return lambda _, inputs, output: output.new_empty(1 << 50) if (inputs[0] == token).any() else output


def wrong_for_a_lone_row(attend, block, least_rows=2):
    """The last of `block` * n + 1 rows gets the first row's mask, as it did in one of torch's GPU kernels."""

    def faulty(query, key, value, tile, scale):
        if query.shape[2] % block == 1 and query.shape[2] >= least_rows:
            mask = tile.mask_past_open
            tile = replace(tile, mask_past_open=torch.cat([mask[:-1], mask[:1]]))
        return attend(query, key, value, tile, scale)

    return faulty
