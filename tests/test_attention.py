import random

import pytest
import tiny
import torch

from turnout.engine import attention
from turnout.engine.plan import whole_pass
from turnout.engine.tree import Tree


@pytest.mark.skipif(not attention.ON_X86, reason="this path needs oneDNN on x86")
@pytest.mark.parametrize("offset", [0, 25, -25, 60, -60, 2000])
@pytest.mark.parametrize("window", [None, 20])
def test_attention_by_products_matches_fp32_however_large_the_scores(offset, window):
    torch.manual_seed(0)
    tree = Tree(whole_pass(tiny.random_forest(random.Random(0), 12), recurrent=False), torch.device("cpu"), 0)
    for tile in tree.tiles(window, torch.bfloat16):
        query, (key, value) = torch.randn(2, 3, len(tile.mask), 16), torch.randn(2, 2, tile.mask.shape[1], 16)
        query[..., 0], key[..., 0] = 4, offset  # Moves every score by `offset`, which a softmax ignores.
        query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
        exact = (query.float() @ key.float().mT[:, None] / 4 + tile.mask).softmax(-1) @ value.float()[:, None]
        torch.testing.assert_close(
            attention._by_products(query, key, value, tile, 0.25).float(), exact, atol=0.03, rtol=0
        )


@pytest.mark.parametrize("offset", [0, 2000])
def test_the_bfloat16_training_path_has_the_gradients_of_fp32(offset):
    torch.manual_seed(0)
    tree = Tree(whole_pass(tiny.random_forest(random.Random(0), 4), recurrent=False), torch.device("cpu"), 0)
    narrow, wide = (Tree(tree.host, tree.device, 0).tiles(None, dtype)[0] for dtype in (torch.bfloat16, torch.float32))
    query, (key, value) = torch.randn(2, 3, len(wide.mask), 16), torch.randn(2, 2, wide.mask.shape[1], 16)
    query[..., 0], key[..., 0] = 4, offset
    gradients = []
    for attend, tile in ((attention._by_softmax, narrow), (attention._fused, wide)):
        inputs = [part.bfloat16().to(tile.mask.dtype).requires_grad_() for part in (query, key, value)]
        attend(*inputs, tile, 0.25).float().sin().sum().backward()
        gradients.append(torch.cat([part.grad[..., 1:].float().flatten() for part in inputs]))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()
