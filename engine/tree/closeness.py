"""Whether two ways of computing the same thing agree, up to rounding. Every start-up check measures it this way."""

from collections.abc import Iterable

import torch
from torch import Tensor

from turnout.heads.errors import LoadError

QUANTISED_TOLERANCE = 0.2  # SmolLM2-135M and granite-3.3-2b differ by under 0.08 in int8.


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
    check_close_in_some_draw([(found, expected)], dtype, whose)


def check_close_in_some_draw(draws: Iterable[tuple[Tensor, Tensor]], dtype: torch.dtype, whose: str) -> None:
    """As `check_close`, for found and expected rows from other tokens in the same shapes. It stops once it is sure.

    Some tokens magnify rounding far past the tolerance, in a sound model too. A kernel's fault follows the shape, not
    the tokens. So a row fails only if it is off in every draw, or is ever not a number.
    """
    least = torch.tensor(torch.inf)
    for found, expected in draws:
        off = differences(found, expected)
        if off.isinf().any():
            raise LoadError(f"on a test input its results differ from {whose}: some are not finite")
        least = torch.minimum(least, off)
        if least.max() < tolerance(dtype):
            return
    raise LoadError(f"on a test input its results differ from {whose} by {least.max():.1%}")
