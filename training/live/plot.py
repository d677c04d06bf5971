"""A trial's plot, as an SVG file: success against the share of steps that the decider takes."""

import math
from importlib.resources import files

from jinja2 import Environment

from turnout.training.judging.plots import TICKS, Plot, Point
from turnout.training.live.results import ArmResult, TrialResult

TICK_SIZES = (0.01, 0.02, 0.04, 0.05, 0.1, 0.2)


def as_svg(result: TrialResult) -> str:
    # Success is mostly near 1, so the vertical axis covers only the range that is used, between round numbers.
    lowest_allowed = max(result.teacher.success - result.max_loss, 0)
    lowest = min(lowest_allowed, *(arm.success_interval[0] for arm in result.arms))
    highest = max(arm.success_interval[1] for arm in result.arms)
    for tick in TICK_SIZES:
        bottom = max(math.ceil(highest / tick - 1e-9) - TICKS, 0) * tick
        if bottom <= lowest:
            break
    plot = Plot("Share of the steps that the decider takes", "Success", y_top=TICKS * tick)

    def at(share: float, success: float) -> Point:
        return plot.at(share, success - bottom)

    def mark(arm: ArmResult) -> dict[str, Point]:
        least, most = arm.success_interval
        share = arm.share_taken
        return {"point": at(share, arm.success), "least": at(share, least), "most": at(share, most)}

    template = (files("turnout.training.live") / "plot.svg").read_text("utf-8")
    return (
        Environment(autoescape=True)
        .from_string(template)
        .render(
            plot=plot,
            ticks=[(point, x_text, f"{bottom + n * tick:.0%}") for n, (point, x_text, _) in enumerate(plot.ticks)],
            curve=[mark(arm) for arm in (result.teacher, *result.candidates, result.alone)],
            chosen=result.chosen and mark(result.chosen),
            present=result.present and mark(result.present),
            limit=at(0, lowest_allowed),
            max_loss=f"{100 * result.max_loss:g}",
            seeds=len(result.measured_seeds),
        )
    )
