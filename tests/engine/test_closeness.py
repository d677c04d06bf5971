"""The start-up checks tell a token that magnifies rounding from a kernel that is wrong."""

import pytest
import torch

from turnout.engine.tree.closeness import check_close_in_some_draw
from turnout.heads.errors import LoadError


def check(*errors_by_draw):
    expected = torch.ones(3, 8)
    draws = [(expected + torch.tensor(errors)[:, None], expected) for errors in errors_by_draw]
    check_close_in_some_draw(draws, torch.bfloat16, "the plain path's")


def test_a_row_fails_only_if_it_is_off_whatever_its_tokens():
    check([0.4, 0.0, 0.01], [0.0, 0.3, 0.01])
    with pytest.raises(LoadError, match=r"by 30\.0%"):
        check([0.4, 0.0, 0.0], [0.3, 0.5, 0.0], [0.9, 0.0, 0.0])
    with pytest.raises(LoadError, match="not finite"):
        check([torch.nan, 0.0, 0.0], [0.0, 0.0, 0.0])
