"""`turnout rollout` and `trial`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from turnout.cli.options import GATE_FAILED, SERVER_ONLY, Overwrite, check_report_path, engine_options
from turnout.training.live.options import DEFAULT_MAX_LOSS, PlayOptions

MAX_SEEDS = 1_000_000  # A slip of the finger must not fill the memory.

Task = Annotated[str, Argument(metavar="FILE.py:Task", help="A class with reset(), step() and teacher().")]
Seeds = Annotated[
    str, Option(metavar="START:END", help="One episode for each. END is left out. Commas join ranges and single seeds.")
]
Workers = Annotated[
    int | None,
    Option(min=1, help="Episodes at a time. The default is one a core, up to 8. Raise it for a slow teacher."),
]
Timeout = Annotated[float, Option(metavar="SECONDS", help="A call of the task that takes longer breaks its episode.")]
MaxSteps = Annotated[int, Option(min=1, help="A longer episode is cut off, and counts as a failure.")]
TeacherStore = Annotated[
    Path | None, Option(help="Where the teacher's answers are kept. The default is FILE.teacher.db, beside the task.")
]


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        start, is_range, end = part.strip().partition(":")
        if not start.isdecimal() or (is_range and not (end.isdecimal() and int(end) > int(start))):
            raise BadParameter(f"{part!r} is neither a seed nor a range such as 0:300.", param_hint="--seeds")
        first, stop = int(start), int(end) if is_range else int(start) + 1
        if len(seeds) + stop - first > MAX_SEEDS:
            raise BadParameter(f"One run plays at most {MAX_SEEDS:,} seeds.", param_hint="--seeds")
        seeds += range(first, stop)
    return seeds


@engine_options(without=SERVER_ONLY)
def rollout(
    task: Task,
    seeds: Seeds,
    output: Annotated[Path, Option("--output", "-o", help="The file of cases to write.")],
    model: Annotated[
        str | None, Option(help="A decider to put in control. The teacher still labels each step.")
    ] = None,
    slips: Annotated[
        float, Option(min=0, max=1, metavar="RATE", help="The share of steps at which a wrong answer is played.")
    ] = 0.0,
    workers: Workers = None,
    timeout: Timeout = PlayOptions.timeout_s,
    max_steps: MaxSteps = PlayOptions.max_steps,
    teacher_store: TeacherStore = None,
    overwrite: Overwrite = False,
    **engine_settings: Any,
) -> None:
    """Play a task, and write each step as a case with the teacher's labels. Run it again to resume."""
    from turnout.training.live.rollout import rollout as play

    options = PlayOptions(workers=workers, timeout_s=timeout, max_steps=max_steps, teacher_store=teacher_store)
    summary = play(
        task,
        parse_seeds(seeds),
        output,
        model=model,
        slips=slips,
        overwrite=overwrite,
        options=options,
        **engine_settings,
    )
    print(*summary.lines, sep="\n")
    print(f"Next: turnout train {output} -o DIR")


@engine_options(without=SERVER_ONLY)
def trial(
    task: Task,
    model: Annotated[str, Option(help="The decider: a folder or a Hub id.")],
    seeds: Seeds,
    max_loss: Annotated[
        float, Option(metavar="RATE", help="How much less often the task may succeed than with the teacher alone.")
    ] = DEFAULT_MAX_LOSS,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the decider here with the chosen thresholds. If none pass, exit with 3."),
    ] = None,
    keep_for_teacher: Annotated[
        list[str] | None, Option(metavar="QUESTION:OUTCOME", help="An answer that is never accepted. Repeatable.")
    ] = None,
    as_is: Annotated[
        bool, Option("--as-is", help="Measure only the thresholds that the decider has, on all the seeds.")
    ] = False,
    json_file: Annotated[Path | None, Option("--json", help="Also write the figures here.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE.svg", help="Also plot success against steps taken here.")] = None,
    workers: Workers = None,
    timeout: Timeout = PlayOptions.timeout_s,
    max_steps: MaxSteps = PlayOptions.max_steps,
    teacher_store: TeacherStore = None,
    overwrite: Overwrite = False,
    **engine_settings: Any,
) -> None:
    """Compare the teacher alone with a decider that defers to it, and find thresholds that bound the loss."""
    chosen_seeds = parse_seeds(seeds)
    for path in filter(None, (json_file, plot)):
        check_report_path(path)
    if plot and plot.suffix.lower() != ".svg":
        raise BadParameter("The plot is an SVG file, so its name must end in .svg.", param_hint="--plot")

    from turnout.training.live.plot import as_svg
    from turnout.training.live.report import as_json, as_lines
    from turnout.training.live.trial import trial as run_trial
    from turnout.training.live.writing import TRIAL_PLOT

    result = run_trial(
        task,
        model,
        chosen_seeds,
        max_loss=max_loss,
        keep_for_teacher=keep_for_teacher or (),
        as_is=as_is,
        output=output,
        overwrite=overwrite,
        options=PlayOptions(workers=workers, timeout_s=timeout, max_steps=max_steps, teacher_store=teacher_store),
        **engine_settings,
    )
    print(*as_lines(result), sep="\n")
    if json_file:
        json_file.write_text(as_json(result), encoding="utf-8")
    if plot:
        plot.write_text(as_svg(result), encoding="utf-8")
    if output and result.output:
        print(f"\nWrote {output}, with the plot in {output / TRIAL_PLOT}.\nNext: turnout serve {output}")
    elif output:
        print(f"\nNo threshold was confirmed, so {output} was not written.")
        raise Exit(GATE_FAILED)
    elif result.chosen:
        print("\nTo write the decider with the chosen threshold, run this again with -o DIR.")
