"""What transformers' modules are, going by their class names and private attributes.

Each family of models has its own copy of the same norms and MLPs, under its own name and with no common base class.
`kind_of` is the one place that knows those names. A module of a known `Kind` has the parts and the maths that its
comment gives, and the CPU's and the GPU's replacements both rely on that.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn

LLAMA_LIKE = ("Llama", "Mistral", "Granite", "GraniteMoe", "Qwen2", "Qwen3", "Qwen3Moe")
QWEN_3_5 = ("Qwen3_5", "Qwen3_5Moe")

# transformers' function for the gated delta rule. It is torch code, inside a wrapper that calls
# flash-linear-attention's kernel instead if that is installed.
DELTA_RULE_NAME = "torch_chunk_gated_delta_rule"
DeltaRule = Callable[..., tuple[Tensor, Tensor]]


class Kind(Enum):
    RMS_NORM = auto()  # Scales by `weight`.
    CENTRED_RMS_NORM = auto()  # Scales by `1 + weight`.
    GATED_RMS_NORM = auto()  # Scales by `weight`, and by the SiLU of a second input.
    SWIGLU_MLP = auto()  # `down_proj(silu(gate_proj(x)) * up_proj(x))`.
    PLAIN_ATTENTION = auto()  # `q_proj`, `k_proj`, `v_proj`, a rotation of whole heads, and `o_proj`. No window.
    GATED_ATTENTION = auto()  # The same with `q_norm` and `k_norm`, part of a head rotated, and a gate on the output.
    DELTA_NET = auto()  # Gated DeltaNet, the recurrent layer of hybrid models.
    SWIGLU_EXPERTS = auto()  # `gate_up_proj` [experts, 2 * inner, width] and `down_proj` [experts, width, inner].
    OTHER_EXPERTS = auto()


# A class's name is its family's, followed by one of these endings.
_ENDINGS = (
    (LLAMA_LIKE, "RMSNorm", Kind.RMS_NORM),
    (QWEN_3_5, "RMSNorm", Kind.CENTRED_RMS_NORM),
    (QWEN_3_5, "RMSNormGated", Kind.GATED_RMS_NORM),
    (LLAMA_LIKE + QWEN_3_5, "MLP", Kind.SWIGLU_MLP),
    (("Llama", "Granite", "GraniteMoe"), "Attention", Kind.PLAIN_ATTENTION),
    (QWEN_3_5, "Attention", Kind.GATED_ATTENTION),
    (QWEN_3_5, "GatedDeltaNet", Kind.DELTA_NET),
)
_KINDS = {family + ending: kind for families, ending, kind in _ENDINGS for family in families}


def kind_of(module: Any) -> Kind | None:
    """None for a module of which nothing is known. Such a module runs as transformers wrote it."""
    if not type(module).__module__.startswith("transformers"):
        return None
    name = type(module).__name__
    if name.endswith("Experts"):
        return Kind.SWIGLU_EXPERTS if _are_swiglu_experts(module) else Kind.OTHER_EXPERTS
    kind = _KINDS.get(name)
    if kind is Kind.SWIGLU_MLP and module.config.hidden_act != "silu":
        return None
    return kind


def _are_swiglu_experts(experts: Any) -> bool:
    usual_layout = {"has_gate": True, "has_bias": False, "is_transposed": False}
    return (
        all(getattr(experts, name, None) == value for name, value in usual_layout.items())
        and getattr(experts, "is_concatenated", True)
        and not getattr(experts, "has_post_expert_norm", False)
        and experts._apply_gate.__name__ == "_default_apply_gate"
        and getattr(experts.config, "hidden_act", None) == "silu"
        and experts.gate_up_proj.is_contiguous()
        and experts.down_proj.is_contiguous()
    )


def epsilon_of(norm: Any) -> float:
    """What an RMS norm of any known kind adds to the mean square."""
    return norm.eps if kind_of(norm) is Kind.CENTRED_RMS_NORM else norm.variance_epsilon


def has_dense_mlp(layer: nn.Module) -> bool:
    """Whether this decoder layer has an `mlp` that maps [1, rows, width] to the same, each row by itself."""
    return type(getattr(layer, "mlp", None)).__name__.endswith("MLP")


def tanh_gelu_layers(module: Any) -> tuple[nn.Linear, nn.Linear] | None:
    """The two layers of a vision tower's MLP, if it is `second(gelu(first(x)))` with the tanh form of GELU."""
    match type(module).__name__:
        case "Idefics3VisionMLP":
            layers, activation = (module.fc1, module.fc2), module.activation_fn
        case "Qwen3_5VisionMLP" | "Qwen3_5MoeVisionMLP":
            layers, activation = (module.linear_fc1, module.linear_fc2), module.act_fn
        case _:
            return None
    return layers if type(activation).__name__ == "GELUTanh" else None


def takes_attention_function(model: Any) -> bool:
    """Whether the model's layers call the function that `set_attn_implementation` names."""
    return model._can_set_attn_implementation()


@contextmanager
def experts_running_on(model: Any, implementation: str) -> Iterator[None]:
    """Changes which of transformers' implementations the model's experts use, and afterwards changes it back."""
    before = model.get_decoder().config._experts_implementation
    try:
        model.set_experts_implementation(implementation)
        yield
    finally:
        model.set_experts_implementation(before)


def delta_rule_with_kernel() -> DeltaRule:
    """transformers' gated delta rule as its models call it: on flash-linear-attention's kernel, if that is there."""
    from transformers.models.qwen3_5 import modeling_qwen3_5  # It takes a second to import.

    return getattr(modeling_qwen3_5, DELTA_RULE_NAME)


def torch_code_in(wrapper: DeltaRule) -> DeltaRule:
    """The plain function inside transformers' wrapper of the delta rule."""
    rule = inspect.unwrap(wrapper)
    if isinstance(rule, nn.Module):  # Where the `kernels` package is installed, it adds a module as one more wrapper.
        rule = inspect.unwrap(inspect.getclosurevars(type(rule).forward).nonlocals["func"])
    return rule


@contextmanager
def without_kernel(model: nn.Module) -> Iterator[None]:
    """Keeps a stock model's delta rule on torch code. A reference that ran on the kernel would share its faults.

    transformers has no switch for this, so meanwhile the function is replaced in its source module, for the whole
    process. Serving is not affected, since it never calls the wrapper.
    """
    sources = {inspect.getmodule(module) for module in model.modules() if kind_of(module) is Kind.DELTA_NET}
    with ExitStack() as undo:
        for source in sources:
            wrapper = getattr(source, DELTA_RULE_NAME)
            undo.callback(setattr, source, DELTA_RULE_NAME, wrapper)
            setattr(source, DELTA_RULE_NAME, torch_code_in(wrapper))
        yield
