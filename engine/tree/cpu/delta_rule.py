"""The gated delta rule on a CPU. Beside transformers' own, it solves smaller systems, and multiplies in bfloat16."""

import torch
from torch import Tensor

from turnout.engine.tree.layer_inputs import SCAN_CHUNK


@torch.autocast("cpu", enabled=False)
def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, memories: Tensor, goes_on: bool
) -> tuple[Tensor, Tensor]:
    """Inputs are [runs, tokens, heads, ...] in whole chunks, and `memories` [runs, heads, key, value] in fp32.

    Returns the outputs and the final memories, which are worked out only if the scan `goes_on`.
    """
    dtype = torch.float32 if torch.is_grad_enabled() else value.dtype  # Gradients need the precision.
    runs, _, heads, width = value.shape

    def chunks(x: Tensor) -> Tensor:
        """[chunks, runs, heads, SCAN_CHUNK, ...]"""
        return x.unflatten(1, (-1, SCAN_CHUNK)).transpose(0, 1).transpose(2, 3)

    # Both meet the keys, and both the memory. `cat` is ten times slower on inputs that are not contiguous.
    pairs = torch.cat([chunks(part).to(dtype).contiguous() for part in (key, query)], dim=3)
    lengths = torch.linalg.vector_norm(pairs, dim=-1, keepdim=True).float()
    pairs = pairs * (lengths.square() + 1e-6).rsqrt().to(dtype)
    pairs = pairs.repeat_interleave(heads // key.shape[2], dim=2) if heads > key.shape[2] else pairs
    pairs, values = pairs.flatten(1, 2), chunks(value).to(dtype).flatten(1, 2)
    keys = pairs[:, :, :SCAN_CHUNK]
    faded, beta = chunks(decay).flatten(1, 2).cumsum(-1)[..., None], chunks(beta).flatten(1, 2).float()[..., None]
    # Clamped, since exp is slow where it underflows.
    between = (faded - faded.mT).clamp(-60, 0).exp().tril()
    overlaps, seen = ((pairs @ keys.mT).unflatten(2, (2, -1)) * between[:, :, None]).unbind(2)
    # Within a chunk, what each token writes depends on what the earlier ones wrote: a triangular system.
    identity = torch.eye(SCAN_CHUNK).expand_as(overlaps)
    writes = torch.linalg.solve_triangular(overlaps * beta, identity, upper=False, unitriangular=True) * beta.mT
    writes, seen, kept = writes.to(dtype), seen.to(dtype), faded.clamp(min=-60).exp()
    narrow_kept, to_end = kept.to(dtype), between[:, :, -1, :, None].to(dtype)

    memory, outputs = memories.flatten(0, 1), []
    for n in range(len(pairs)):
        recalled = torch.bmm(pairs[n], memory.to(dtype)).unflatten(1, (2, -1)) * narrow_kept[n, :, None]
        written = torch.bmm(writes[n], values[n] - recalled[:, 0])
        outputs.append((recalled[:, 1] + torch.bmm(seen[n], written)).view(runs, heads, -1, width))
        if goes_on or n + 1 < len(pairs):
            added = torch.bmm(keys[n].mT, written * to_end[n]).float()
            memory = added.addcmul_(memory, kept[n, :, -1:])
    output = torch.cat(outputs, dim=2).mul_(key.shape[-1] ** -0.5).to(value.dtype)
    return output.transpose(1, 2), memory.view_as(memories)
