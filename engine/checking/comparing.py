"""Holding the fast path's results and training's gradients to the plain path's.

How far two right results may differ depends on the model as much as on the number format. So it is measured: the
plain path runs once more in float32, and the limits are multiples of what that changes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from turnout.engine.checking.plain import PlainPath, reads_of
from turnout.engine.checking.report import Finding, Status
from turnout.engine.checking.trials import Trial, TrialWriter
from turnout.engine.tree.closeness import QUANTISED_TOLERANCE, differences
from turnout.heads.segments import Segment

ROUNDING_TOKENS = 200
LEAST_ROWS_FOR_MEDIAN = 8
MOST_SHAPES_NAMED = 6


@dataclass(frozen=True)
class Limits:
    """Differences between two rows, as shares of a row's length. Two unrelated rows differ by about 1."""

    median_row: float
    single_row: float
    gradient: float
    # Whether a few rows may pass `single_row`. Some tokens magnify rounding tenfold in stock transformers too, and
    # rounding may send a token to other experts. A faulty kernel, unlike those, errs again on each shape of its kind.
    allows_strays: bool = True


# However much a model magnifies rounding, results that differ by more than these are of no use.
WIDEST = Limits(median_row=0.3, single_row=0.5, gradient=0.5)
ROWS_PER_STRAY, WORST_STRAY = 100, 0.9


@torch.no_grad()
def measure_limits(plain: PlainPath, writer: TrialWriter, quantised: bool) -> Limits:
    rounding = 0.0
    if plain.dtype != torch.float32:
        segment = Segment(writer.start(ROUNDING_TOKENS))
        with plain.in_float32():
            exact = plain.hidden(segment)
        rounding = float(differences(plain.hidden(segment), exact).median())
    median_row = max(4 * rounding, QUANTISED_TOLERANCE if quantised else 1e-3)
    gradient = max((30 if plain.has_experts else 15) * rounding, 0.01)
    return Limits(
        median_row=min(median_row, WIDEST.median_row),
        single_row=WIDEST.single_row if plain.has_experts else min(4 * median_row, WIDEST.single_row),
        gradient=min(gradient, WIDEST.gradient),
        allows_strays=plain.dtype != torch.float32 or quantised or plain.has_experts,
    )


@torch.no_grad()
def compare_forward(plain: PlainPath, results: Sequence[tuple[Trial, Tensor]], limits: Limits) -> Finding:
    """`results` has each trial with the engine's reads for it."""
    expected = _plain_reads(plain, [segment for trial, _ in results for segment in trial.segments])
    errors = [
        (trial, differences(found, torch.cat([expected[segment] for segment in trial.segments])))
        for trial, found in results
    ]
    all_rows = torch.cat([rows for _, rows in errors])
    strays = int((all_rows > limits.single_row).sum())
    strays_allowed = math.ceil(len(all_rows) / ROWS_PER_STRAY) if limits.allows_strays else 0
    worst_allowed = WORST_STRAY if strays <= strays_allowed else limits.single_row
    wrong = [
        f"{trial.name} ({rows.max():.1%})"
        for trial, rows in errors
        if rows.max() > worst_allowed or (len(rows) >= LEAST_ROWS_FOR_MEDIAN and rows.median() > limits.median_row)
    ]
    detail = (
        f"In {len(results)} shapes of up to {max(segment.end for segment in expected):,} tokens, cached and uncached, "
        f"the engine differs from stock transformers by {all_rows.median():.2%} at the median "
        f"(limit {limits.median_row:.2%}) and {all_rows.max():.2%} at worst. "
        f"Rows over {limits.single_row:.1%}: {strays} of {len(all_rows)} (limit {strays_allowed})."
    )
    if not wrong and all_rows.median() <= limits.median_row:
        return Finding("Forward pass", Status.PASSED, detail)
    if wrong:
        shown = wrong[:MOST_SHAPES_NAMED]
        if unnamed := len(wrong) - len(shown):
            shown.append(f"and {unnamed} more")
        detail += f" Wrong: {'; '.join(shown)}."
    advice = (
        "Do not serve with these settings: the engine computes wrong numbers. Please report it. "
        "Meanwhile, check whether --dtype float32 without --quantize, or --device cpu, passes."
    )
    return Finding("Forward pass", Status.FAILED, detail, advice)


def _plain_reads(plain: PlainPath, segments: list[Segment]) -> dict[Segment, Tensor]:
    reads: dict[Segment, Tensor] = {}
    computed: Segment | None = None
    for segment in tqdm(segments[::-1], unit="sequence", leave=False, disable=None):
        # A causal sequence also gives the hidden states of each of its beginnings.
        if computed is None or computed.two_way or segment.two_way or computed.path()[: segment.end] != segment.path():
            computed, hidden = segment, plain.hidden(segment)
        reads[segment] = reads_of(segment, hidden).cpu()
    return reads


def compare_backward(plain: PlainPath, writer: TrialWriter, limits: Limits) -> Finding:
    """Training's pass takes the model over, so `plain` is of no further use.

    The gradients are those of the layers' norms. They need next to no memory, and every layer's flow reaches them.
    """
    trees = writer.gradient_passes()
    norms = plain.norm_weights()
    if not norms:
        return Finding("Backward pass", Status.UNPROVEN, "Its layers have no norms whose gradients could be compared.")
    for weight in norms:
        weight.requires_grad_()

    def gradients(reads: list[Tensor]) -> tuple[Tensor, ...]:
        vectors = torch.cat(reads)
        directions = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(vectors, norms, directions.to(vectors.device))

    with plain.stock_code():
        expected = [gradients([reads_of(segment, plain.hidden(segment)) for segment in tree]) for tree in trees]
    errors = []
    for tree, plain_gradients in zip(trees, expected, strict=True):
        with torch.autocast(plain.device.type, torch.bfloat16, enabled=plain.dtype == torch.bfloat16):
            reads = plain.training_vectors(tree)
        pairs = zip(gradients(reads), plain_gradients, strict=True)
        by_norm = torch.stack(
            [differences(found.float().flatten(), wanted.float().flatten()) for found, wanted in pairs]
        )
        errors.append(float(by_norm.mean()))

    detail = f"Training's gradients differ from stock transformers' by {max(errors):.2%} (limit {limits.gradient:.2%})."
    if max(errors) <= limits.gradient:
        return Finding("Backward pass", Status.PASSED, detail)
    advice = "Do not train with these settings, and please report it. Serving uses no gradients."
    return Finding("Backward pass", Status.FAILED, detail, advice)
