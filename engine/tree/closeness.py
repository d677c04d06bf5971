"""Whether two ways of computing the same thing agree, up to rounding. Every start-up check measures it this way."""

import torch
from torch import Tensor

from turnout.heads.errors import LoadError


def differences(found: Tensor, expected: Tensor) -> Tensor:
    """Each row's distance from the expected row, as a share of that row's length. Infinite if it is not a number.

    Takes two of [..., width] and returns [...].
    """
    shares = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return shares.nan_to_num(nan=torch.inf, posinf=torch.inf)


def tolerance(dtype: torch.dtype) -> float:
    """The difference that rounding to `dtype` through every layer may explain."""
    return 1e-3 if dtype == torch.float32 else 0.1


def check_close(found: Tensor, expected: Tensor, dtype: torch.dtype, whose: str) -> None:
    """Raises if any row is further off than rounding explains. `whose` names the source of `expected` in the error."""
    worst = differences(found, expected).max()
    if not worst < tolerance(dtype):
        raise LoadError(f"on a test input its results differ from {whose} by {worst:.1%}")
