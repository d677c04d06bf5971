"""Placing a box: each patch says how likely it is to be on the target, and where that target's edges would be."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.heads.questions.edges import MIN_OVERLAP

HIDDEN = 48
DILATIONS = (1, 2, 4)  # With these, a patch sees seven patches in each direction.
USUAL_REACH = 0.08  # Before training: how far each edge is from a patch, as a fraction of the image's side.
EPSILON = 1e-6


class Votes(NamedTuple):
    scores: Tensor  # [questions, patches]: logits of being the middle of the target.
    boxes: Tensor  # [questions, patches, 4]: top, bottom, left and right.


class Placing(NamedTuple):
    edges: Tensor  # [questions, 4]
    signs: Tensor  # [questions, SIGN_COUNT]: what the confidence is worked out from.


SIGN_COUNT = 3
SUPPORT = 0  # The place among them of the log odds of the share of the vote that is on the answer's target.


class Locator(nn.Module):
    """The words of a question choose a direction among the patches' vectors, and so which patches look like its target.

    Where a target ends is learned once, for all questions together.
    """

    def __init__(self, word_count: int, width: int) -> None:
        super().__init__()
        self.sought = nn.Parameter(torch.zeros(word_count, width))
        self.shifts = nn.Parameter(torch.zeros(word_count, HIDDEN))
        self.from_patch = nn.Linear(width, HIDDEN)
        self.from_place_and_match = nn.Linear(3, HIDDEN, bias=False)
        self.spreads = nn.ModuleList(
            nn.Conv2d(HIDDEN, HIDDEN, 3, padding=step, dilation=step, groups=HIDDEN) for step in DILATIONS
        )
        self.mixes = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in DILATIONS)
        self.to_votes = nn.Linear(HIDDEN, 5)
        nn.init.zeros_(self.to_votes.weight)
        nn.init.zeros_(self.to_votes.bias)

    def forward(self, patches: Tensor, words: Tensor) -> Votes:
        """`patches` is [questions, rows, columns, width], and `words` is [questions, word count]."""
        count, rows, columns, _ = patches.shape
        centres = patch_centres(rows, columns).to(patches.device)
        match = torch.einsum("qrcw,qw->qrc", patches, words @ self.sought)[..., None]
        places = (4 * centres - 2).view(1, rows, columns, 2).expand(count, -1, -1, -1)
        hidden = self.from_patch(patches) + self.from_place_and_match(torch.cat([places, match], -1))
        hidden = F.relu(hidden + (words @ self.shifts)[:, None, None])
        for spread, mix in zip(self.spreads, self.mixes, strict=True):
            hidden = hidden + F.relu(mix(spread(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)))
        outputs = self.to_votes(hidden).flatten(1, 2)
        reaches = USUAL_REACH * outputs[..., 1:].clamp(max=4).exp()
        boxes = centres.repeat_interleave(2, -1) + reaches * reaches.new_tensor([-1, 1, -1, 1])
        return Votes(outputs[..., 0] + match.flatten(1), boxes)


def patch_centres(rows: int, columns: int) -> Tensor:
    """[rows * columns, 2]: down and across, as fractions, row by row."""
    return torch.cartesian_prod((torch.arange(rows) + 0.5) / rows, (torch.arange(columns) + 0.5) / columns)


def closeness_to_middle(boxes: Tensor, rows: int, columns: int) -> Tensor:
    """[boxes, rows * columns]: shares that peak in a box's middle, and are 0 outside it. Even a speck gets a patch."""
    middles, half_sides = (boxes[:, ::2] + boxes[:, 1::2]) / 2, (boxes[:, 1::2] - boxes[:, ::2]) / 2
    half_sides = half_sides.maximum(0.51 / torch.tensor([rows, columns]))
    offsets = (patch_centres(rows, columns) - middles[:, None]) / half_sides[:, None]
    closeness = (1 - offsets.square()).clamp(min=0).prod(-1)
    return closeness / closeness.sum(-1, keepdim=True)


def overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """`Edges.overlap` for tensors of [..., 4]."""
    starts, ends = torch.maximum(boxes[..., ::2], others[..., ::2]), torch.minimum(boxes[..., 1::2], others[..., 1::2])
    shared = (ends - starts).clamp(min=0).prod(-1)
    areas = (boxes[..., 1::2] - boxes[..., ::2]).prod(-1) + (others[..., 1::2] - others[..., ::2]).prod(-1)
    return shared / (areas - shared).clamp(min=EPSILON)


def settle(votes: Votes, voters: int = 64) -> Placing:
    """The mean of the boxes near the best supported one. The mean of them all could lie between two things."""
    shares, best = votes.scores.softmax(-1).topk(min(voters, votes.scores.shape[-1]))  # [questions, voters]
    boxes = votes.boxes.take_along_dim(best[..., None], 1).clamp(0, 1)
    alike = overlaps(boxes[:, :, None], boxes[:, None])  # [questions, voters, voters]
    winner = (alike * shares[:, None]).sum(-1).argmax(-1)
    # A voter fades in as it nears the winner, so that a small change of the image never makes the box jump.
    weights = shares * (alike[torch.arange(len(winner)), winner] - MIN_OVERLAP / 2).clamp(min=0)
    edges = (weights[..., None] * boxes).sum(1) / weights.sum(-1, keepdim=True).clamp(min=EPSILON**2)

    with_answer = overlaps(votes.boxes.clamp(0, 1), edges[:, None])  # [questions, patches]
    all_shares = votes.scores.softmax(-1)
    support = (all_shares * (4 * with_answer).clamp(max=1)).sum(-1)  # The share that is on the same thing.
    agreement = (all_shares * with_answer).sum(-1) / support.clamp(min=EPSILON)
    # A softmax finds a winner even where nothing looks like the target, so the height of the peak counts too.
    prominence = votes.scores.logsumexp(-1) - votes.scores.median(-1).values
    return Placing(edges, torch.stack([support.logit(1e-4), agreement.logit(1e-4), prominence], -1))
