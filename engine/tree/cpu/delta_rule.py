"""The gated delta rule on a CPU. Beside transformers' own, it solves smaller systems, and multiplies in bfloat16.

Each head has a memory, a matrix from keys to values. At each token the memory decays. The token's *surprise* is its
value, less what the memory holds for its key, and `beta` of that is written under the key. Its query then reads the
memory. Tokens are taken a chunk at a time: all that does not depend on the memory is done for every chunk at once.
"""

import torch
from torch import Tensor

from turnout.engine.tree.scans import SCAN_CHUNK

LEAST_EXPONENT = -60  # exp is slow where it underflows.


@torch.autocast("cpu", enabled=False)
def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, memories: Tensor, needs_final: bool
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, in the shape of `value`, and the final memories, which are right only if `needs_final`.

    `query` and `key` are [runs, tokens, key heads, key width], with tokens in whole chunks. `value` is
    [runs, tokens, heads, value width]. `decay`, a logarithm, and `beta` are [runs, tokens, heads]. `memories` is
    [runs, heads, key width, value width] in fp32, and is not changed.
    """
    dtype = torch.float32 if torch.is_grad_enabled() else value.dtype  # Gradients need the precision.
    runs, _, heads, value_width = value.shape
    key_heads, key_width = key.shape[2:]

    # From here on, tensors are [chunks, runs * heads, a chunk's tokens, ...].
    keys_and_queries = _unit_keys_and_queries(key, query, heads // key_heads, dtype)
    values = _in_chunks(value).to(dtype).flatten(1, 2)
    keys = keys_and_queries[:, :, :SCAN_CHUNK]
    log_kept = _in_chunks(decay).flatten(1, 2).cumsum(-1)[..., None]
    beta = _in_chunks(beta).flatten(1, 2).float()[..., None]

    # [..., later token, earlier token]: how much of the earlier one's write has not decayed by the later one,
    # and how much of it the later one's key and query then find.
    kept_between = (log_kept - log_kept.mT).clamp(LEAST_EXPONENT, 0).exp().tril()
    products = (keys_and_queries @ keys.mT).unflatten(2, (2, -1))
    key_overlaps, query_overlaps = (products * kept_between[:, :, None]).unbind(2)
    # What each token writes depends on what the chunk's earlier tokens wrote: a triangular system.
    identity = torch.eye(SCAN_CHUNK).expand_as(key_overlaps)
    inverse = torch.linalg.solve_triangular(key_overlaps * beta, identity, upper=False, unitriangular=True)
    surprises_to_writes = (inverse * beta.mT).to(dtype)
    query_overlaps = query_overlaps.to(dtype)
    kept = log_kept.clamp(min=LEAST_EXPONENT).exp()  # Of the memory with which the chunk began.
    kept_rounded = kept.to(dtype)
    kept_to_end = kept_between[:, :, -1, :, None].to(dtype)

    memory = memories.flatten(0, 1)
    chunk_count = len(keys_and_queries)
    outputs = []
    for chunk in range(chunk_count):
        # [runs * heads, 2, tokens, value width]: what the memory holds for the keys, and for the queries.
        recalled = torch.bmm(keys_and_queries[chunk], memory.to(dtype)).unflatten(1, (2, -1))
        recalled = recalled * kept_rounded[chunk, :, None]
        written = torch.bmm(surprises_to_writes[chunk], values[chunk] - recalled[:, 0])
        read = recalled[:, 1] + torch.bmm(query_overlaps[chunk], written)
        outputs.append(read.view(runs, heads, -1, value_width))
        if needs_final or chunk + 1 < chunk_count:
            added = torch.bmm(keys[chunk].mT, written * kept_to_end[chunk]).float()
            memory = added.addcmul_(memory, kept[chunk, :, -1:])
    output = torch.cat(outputs, dim=2).mul_(key_width**-0.5).to(value.dtype)
    return output.transpose(1, 2), memory.view_as(memories)


def _in_chunks(x: Tensor) -> Tensor:
    """[runs, tokens, heads, ...] to [chunks, runs, heads, SCAN_CHUNK, ...]."""
    return x.unflatten(1, (-1, SCAN_CHUNK)).transpose(0, 1).transpose(2, 3)


def _unit_keys_and_queries(key: Tensor, query: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """[chunks, runs * heads, 2 * SCAN_CHUNK, key width]: a chunk's keys and then its queries, each of length 1.

    Both are multiplied by the keys and by the memory, so together they take half as many products.
    """
    # `cat` is ten times slower on inputs that are not contiguous.
    both = torch.cat([_in_chunks(part).to(dtype).contiguous() for part in (key, query)], dim=3)
    lengths = torch.linalg.vector_norm(both, dim=-1, keepdim=True).float()
    both = both * (lengths.square() + 1e-6).rsqrt().to(dtype)
    if group > 1:
        both = both.repeat_interleave(group, dim=2)
    return both.flatten(1, 2)
