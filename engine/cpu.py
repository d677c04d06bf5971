"""Speed on a CPU: stand-ins for a backbone's modules (for inference only), and care for threads and memory."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from turnout.engine.attention import ON_X86, tree_attention
from turnout.engine.backbone import Backbone, override_forward

T = TypeVar("T")
onednn: Any = torch.ops.mkldnn

# transformers gives each family a copy of these Llama modules under its own name.
LLAMA_LIKE = ("Llama", "Granite", "GraniteMoe")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


class PackedLinear(nn.Module):
    """Linear layers side by side, kept in oneDNN's own layout. Stock torch copies a weight into it on every call."""

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        self.packed = onednn._reorder_linear_weight(torch.cat([linear.weight for linear in linears]), 256)
        self.bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])

    def forward(self, x: Tensor) -> Tensor:
        return onednn._linear_pointwise.default(x, self.packed, self.bias, "none", [], "")


class FusedAttention(nn.Module):
    """One projection for queries, keys and values, and one rotation for the first two."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layer_idx, self.head_dim, self.scaling = stock.layer_idx, stock.head_dim, stock.scaling
        self.heads = [stock.q_proj.out_features // self.head_dim, stock.k_proj.out_features // self.head_dim]
        self.qkv = PackedLinear(stock.q_proj, stock.k_proj, stock.v_proj)
        self.out = PackedLinear(stock.o_proj)

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any) -> Any:
        projected = self.qkv(hidden_states).unflatten(-1, (-1, self.head_dim))
        plain, value = projected.split([sum(self.heads), self.heads[1]], dim=2)
        cos, sin = (part[:, :, None] for part in position_embeddings)
        half = self.head_dim // 2
        turned = plain * cos
        turned[..., :half].addcmul_(plain[..., half:], sin[..., :half], value=-1)
        turned[..., half:].addcmul_(plain[..., :half], sin[..., half:])
        query, key, value = (part.transpose(1, 2) for part in (*turned.split(self.heads, dim=2), value))
        mixed, _ = tree_attention(self, query, key, value, None, tree=kwargs["tree"], scaling=self.scaling)
        return self.out(mixed.flatten(2)), None


class FusedMLP(nn.Module):
    """The activation and the gating happen inside the matrix products."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = map(PackedLinear, (stock.gate_proj, stock.up_proj, stock.down_proj))

    def forward(self, x: Tensor) -> Tensor:
        gate = onednn._linear_pointwise.default(x, self.gate.packed, self.gate.bias, "swish", [], "")
        return self.down(onednn._linear_pointwise.binary(x, gate, self.up.packed, self.up.bias, "mul"))


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    """The stock module makes an fp32 copy of `x` and goes over it five times."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
    scale = length.square_().div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (x * scale.to(x.dtype)).mul_(norm.weight)


def in_passing_thread(work: Callable[[], T]) -> T:
    """Run torch code in a thread that then ends, and takes its OpenMP workers with it.

    Every thread that has run torch keeps a set of workers. With more of them than cores, OpenMP puts
    them to sleep between operations, and the engine's passes take half as long again.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # A daemon, so that Ctrl-C need not wait for a download.
    return outcome.result()


def tune_memory() -> None:
    """Settings for the whole process. Call it before the first pass."""
    # oneDNN and torch each keep 1,024 compiled kernels by default. As shapes vary, those grow past a gigabyte.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "160")
    # By default each large activation is handed back to the kernel, and faulted in again by the next layer.
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in ((M_MMAP_THRESHOLD, 32), (M_TRIM_THRESHOLD, 128), (M_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)


def tune(backbone: Backbone) -> None:
    if not ON_X86 or backbone.dtype == torch.float16:
        return
    for layer in backbone.layers:
        _tune_children(layer)
    # What was not packed still maps the checkpoint's files, and would keep every page that was read resident.
    for weight in backbone.model.parameters():
        weight.data = weight.data.clone()


def _tune_children(parent: Any) -> None:
    for name, child in list(parent.named_children()):
        unadapted = not any(hasattr(part, "base_layer") for part in child.children())
        if type(child) is nn.Linear:
            setattr(parent, name, PackedLinear(child))
        elif _is(child, "Attention") and unadapted:
            setattr(parent, name, FusedAttention(child))
        elif _is(child, "MLP") and unadapted and child.config.hidden_act == "silu":
            setattr(parent, name, FusedMLP(child))
        elif _is(child, "RMSNorm"):
            override_forward(child, _rms_norm)
        elif not hasattr(child, "base_layer"):  # peft reads the weights of the layers that it wraps.
            _tune_children(child)


def _is(module: nn.Module, kind: str) -> bool:
    return type(module).__name__ in (family + kind for family in LLAMA_LIKE)
