"""`turnout rollout` and `trial`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from turnout.cli.options import SERVER_ONLY, Overwrite, engine_options
from turnout.training.live.options import PlayOptions

Task = Annotated[str, Argument(metavar="FILE.py:Task", help="A class with reset(), step() and teacher().")]
Seeds = Annotated[
    str, Option(metavar="START:END", help="One episode for each. END is left out. Commas join ranges and single seeds.")
]
Workers = Annotated[
    int | None,
    Option(min=1, help="Episodes at a time. The default is one for each core; raise it if the teacher is slow."),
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
        seeds += range(int(start), int(end) if is_range else int(start) + 1)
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
