"""The private API of other libraries that loading a model needs."""

import torch


def cpu_multiplies_bfloat16() -> bool:
    """Whether this CPU has AVX-512's bfloat16 instructions. Without them, bfloat16 is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()
