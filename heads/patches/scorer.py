"""Scoring a question's outcomes by what an image's patches hold."""

import math

import torch
from torch import Tensor, nn

MAX_DIRECTIONS = 256  # For all the outcomes and words together.


class Scorer(nn.Module):
    """Each outcome has a direction among the patches' vectors, and scores a soft maximum of how far they lie along it.

    So one small thing can decide the answer, which a mean over the image would drown. The words that vary most turn the
    directions, so a question may say what to look for. Every word also counts for or against each outcome by itself.

    It holds several `copies`, which are fitted side by side on different folds. A stored one has only one.
    """

    def __init__(self, word_count: int, outcome_count: int, width: int, copies: int = 1) -> None:
        super().__init__()
        turning_words = min(word_count, max(1, MAX_DIRECTIONS // outcome_count))
        self.sought = nn.Parameter(torch.zeros(copies, turning_words, outcome_count, width))
        self.by_word = nn.Parameter(torch.zeros(copies, word_count, outcome_count))

    def forward(self, patches: Tensor, words: Tensor) -> Tensor:
        """From [questions, patches, width] and [questions, word count], to [questions, copies, outcomes]."""
        copies, turning_words, outcome_count, _ = self.sought.shape
        if turning_words == 1:  # That is the constant, so all the questions have the same directions.
            along = self.sought.flatten(0, 2) @ patches.mT
        else:
            along = torch.einsum("qv,cvow->qcow", words[:, :turning_words], self.sought).flatten(1, 2) @ patches.mT
        peaks = along.logsumexp(-1) - math.log(patches.shape[1])
        return peaks.view(-1, copies, outcome_count) + torch.einsum("qv,cvo->qco", words, self.by_word)
