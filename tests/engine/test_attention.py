import random
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F

from turnout.engine.batching.plan import whole_pass
from turnout.engine.tree import attention
from turnout.engine.tree.cpu import ON_X86
from turnout.engine.tree.cpu import attention as cpu_attention
from turnout.engine.tree.layer_inputs import Tree
from turnout.heads.segments import Segment


@pytest.mark.skipif(not ON_X86, reason="this path needs oneDNN on x86")
@pytest.mark.parametrize("offset", [0, 25, -25, 60, -60, 2000])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("block_keys", [cpu_attention.BLOCK_KEYS, 64])
def test_attention_by_products_matches_fp32_however_large_the_scores(offset, window, block_keys, monkeypatch):
    monkeypatch.setattr(cpu_attention, "BLOCK_KEYS", block_keys)
    torch.manual_seed(0)
    segments = [*tiny.random_forest(random.Random(0), 12), Segment(range(600), None, [(0, 1)])]
    tree = Tree(whole_pass(segments, recurrent=False), torch.device("cpu"), 0)
    for tile in tree.tiles(window, torch.bfloat16):
        query, (key, value) = torch.randn(2, 3, len(tile.mask), 16), torch.randn(2, 2, tile.mask.shape[1], 16)
        query[..., 0], key[..., 0] = 4, offset  # Moves every score by `offset`, which a softmax ignores.
        query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
        exact = (query.float() @ key.float().mT[:, None] / 4 + tile.mask).softmax(-1) @ value.float()[:, None]
        with torch.no_grad():
            found = attention._attend(query, key, value, tile, 0.25)
            took_sigmoids = cpu_attention.attend_by_sigmoids(query, key, value, tile, 0.25) is not None
        torch.testing.assert_close(found.float(), exact, atol=0.03, rtol=0)
        assert took_sigmoids == (abs(offset) <= 25)


@pytest.mark.parametrize("window", [None, 20])
@torch.no_grad()
def test_bfloat16_tiles_show_the_same_keys_and_keep_each_sequences_pairs(window):
    batch = whole_pass(tiny.random_forest(random.Random(0), 30), recurrent=False)
    narrow, wide = (Tree(batch, torch.device("cpu"), 0).tiles(window, kind) for kind in (torch.bfloat16, torch.float32))
    numbers = torch.arange(len(batch.tokens) + 32)
    for paired, plain in zip(narrow, wide, strict=True):
        for paired_row, plain_row in zip(paired.mask == 0, plain.mask == 0, strict=True):
            seen = numbers[paired.keys][paired_row]
            assert seen.tolist() == numbers[plain.keys][plain_row].tolist()
            shifts = (paired_row.nonzero()[:, 0] - batch.positions[seen]) % 2
            assert len(shifts.unique()) == 1 and (window or shifts[0] == 0)


@pytest.mark.parametrize("offset", [0, 2000])
def test_the_bfloat16_training_path_has_the_gradients_of_fp32(offset):
    torch.manual_seed(0)
    tree = Tree(whole_pass(tiny.random_forest(random.Random(0), 4), recurrent=False), torch.device("cpu"), 0)
    narrow, wide = (Tree(tree.host, tree.device, 0).tiles(None, dtype)[0] for dtype in (torch.bfloat16, torch.float32))
    query, (key, value) = torch.randn(2, 3, len(wide.mask), 16), torch.randn(2, 2, wide.mask.shape[1], 16)
    query[..., 0], key[..., 0] = 4, offset
    gradients = []
    for attend, tile in ((attention._attend, narrow), (attention._fused, wide)):
        inputs = [part.bfloat16().to(tile.mask.dtype).requires_grad_() for part in (query, key, value)]
        attend(*inputs, tile, 0.25).float().sin().sum().backward()
        gradients.append(torch.cat([part.grad[..., 1:].float().flatten() for part in inputs]))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_off_the_cpu_keys_and_values_reach_the_kernel_with_a_real_copy_for_each_head(monkeypatch):
    """With a head stride of 0, torch's memory-efficient kernel gives the last of 32n + 1 rows the wrong mask."""
    tile = Tree(whole_pass([Segment(range(65), None, [(0, 1)])], False), torch.device("cpu"), 0).tiles(
        None, torch.float
    )[0]
    query, (key, value) = torch.randn(2, 3, 65, 16), torch.randn(2, 2, 96, 16)
    on_cpu, kernel, given = attention._fused(query, key, value, tile, 0.25), F.scaled_dot_product_attention, []
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *parts, **more: given.extend(parts) or kernel(*parts, **more)
    )
    torch.testing.assert_close(attention._fused(query, key, value, tile, 0.25), on_cpu)
    assert [(part.shape[1], part.is_contiguous()) for part in given[1:3]] == [(3, True)] * 2


@pytest.mark.parametrize(("window", "two_way"), [(None, False), (None, True), (512, False)])
def test_masks_grow_no_faster_than_the_state(window, two_way):
    def mask_elements(tokens):
        batch = whole_pass([Segment([1] * tokens, None, [(0, 1)], two_way)], recurrent=False)
        return sum(
            tile.mask_past_open.numel() for tile in Tree(batch, torch.device("cpu"), 0).tiles(window, torch.float)
        )

    assert mask_elements(8192) <= 2.2 * mask_elements(4096)


@pytest.mark.skipif(not ON_X86, reason="this path needs oneDNN on x86")
def test_a_state_twice_as_long_needs_no_larger_products_and_no_new_shapes_of_them(monkeypatch):
    """oneDNN keeps memory for each shape that it has seen."""
    shapes, product = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda left, right, out: shapes.add(left.shape) or product(left, right, out=out))

    def shapes_for(tokens):
        tree = Tree(whole_pass([Segment([1] * tokens, None, [(0, 1)])], False), torch.device("cpu"), 1)
        parts = torch.randn(3, 1, 1, tokens, 8).bfloat16()
        with torch.no_grad():
            attention.tree_attention(SimpleNamespace(layer_idx=0), *parts, None, tree=tree)
        return set(shapes)

    assert shapes_for(4096) == shapes_for(8192) != set()
