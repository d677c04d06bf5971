"""`turnout train` and `calibrate`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from turnout.cli.options import SERVER_ONLY, Device, Dtype, Overwrite, engine_options

MaxError = Annotated[
    list[str] | None,
    Option(
        metavar="[QUESTION=]RATE",
        help="The share of accepted answers that may be wrong, for all questions or for one. Repeatable. "
        "The default is 0.05, or what the decider had before.",
    ),
]
MaxMiss = Annotated[
    list[str] | None,
    Option(
        metavar="QUESTION:OUTCOME=RATE",
        help="Of the cases whose truth is this outcome, the share that may be accepted with another answer, "
        "as in refund:true=0.02. Repeatable.",
    ),
]
Folder = Annotated[Path, Option("--output", "-o", help="The folder to write the decider to.")]


def train(
    output: Folder,
    cases: Annotated[list[Path] | None, Argument(help="Files of labelled cases.")] = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="DIR", help="Go on from this decider and its cases, with any new ones.")
    ] = None,
    base: Annotated[
        str | None,
        Option(help="An encoder, a chat or vision model, or a published decider. The default suits the data."),
    ] = None,
    head: Annotated[
        str | None,
        Option(
            help="match learns fixed questions on an encoder. On a chat model, labels reads any question, "
            "and set learns fixed ones. patches learns from images. The default suits the data."
        ),
    ] = None,
    frozen: Annotated[
        bool, Option("--frozen", help="Leave the base as it is, and train only a small head. Much quicker.")
    ] = False,
    max_error: MaxError = None,
    max_miss: MaxMiss = None,
    test: Annotated[Path | None, Option(help="Report on these cases, in place of held-out ones.")] = None,
    epochs: Annotated[
        float | None,
        Option(help="Passes over the cases when tuning the base. The default suits the data and hardware."),
    ] = None,
    image_size: Annotated[
        int | None,
        Option(metavar="PIXELS", help="The side of the square that each image is stretched to.  [default: 512]"),
    ] = None,
    made_errors: Annotated[
        bool, Option(help="Make up steps that follow a failed tool call, if the cases have few.")
    ] = True,
    seed: Annotated[int, Option(help="For dividing the cases, and for training.")] = 0,
    overwrite: Overwrite = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    quantize: Annotated[
        str, Option(help="auto has a CPU serve the decider in int8, if its held-out answers stay alike. none does not.")
    ] = "auto",
) -> None:
    """Train, calibrate and test a decider. After an interruption, run it again and it goes on."""
    from turnout.training.calibrating.asked_limits import AskedLimits
    from turnout.training.cases.truth import read_labelled

    limits = AskedLimits.parse(max_error or (), max_miss or ())
    if not cases and not start_from:
        raise BadParameter("Give at least one file of cases.", param_hint="CASES")
    labelled, held_out = read_labelled(cases) if cases else [], read_labelled([test]) if test else None

    from turnout.training import train as trainer
    from turnout.training.calibrating.findings import summary
    from turnout.training.fitting.recipe import Recipe
    from turnout.training.judging.report import as_lines

    recipe = Recipe(
        base=base,
        head=head,
        start_from=start_from,
        frozen=frozen,
        epochs=epochs,
        image_size=image_size,
        made_errors=made_errors,
        max_error=limits.max_error,
        max_error_by_question=limits.max_error_by_question,
        max_miss=limits.max_miss,
        seed=seed,
        device=device,
        dtype=dtype,
        quantize=quantize,
    )
    if result := trainer.train(labelled, output, recipe, held_out, overwrite, cases or ()):
        print("", *as_lines([result]), *summary(result["thresholds"], result), "", sep="\n")
        print(f"Wrote {output}, with these figures and their plots in {output / 'report.html'}.")
        print(f"Next: turnout serve {output}")


@engine_options(without=[*SERVER_ONLY, "cache_gib"])
def calibrate(
    model: Annotated[str, Argument(help="A Hub id or a folder.")],
    cases: Annotated[Path, Argument(help="Labelled cases that it was not trained on.")],
    output: Folder,
    max_error: MaxError = None,
    max_miss: MaxMiss = None,
    policy: Annotated[
        str | None,
        Option(
            metavar="FILE.py:function",
            help="Your function from the answers to an action. --max-error then limits its wrong actions.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    **engine_settings: Any,
) -> None:
    """Use labelled cases to correct a model's probabilities, and to settle which answers get x_accept."""
    from turnout.training.calibrating.asked_limits import AskedLimits
    from turnout.training.cases.truth import read_labelled

    limits = AskedLimits.parse(max_error or (), max_miss or ())
    labelled = read_labelled([cases])

    from turnout.training import calibrate as calibrator
    from turnout.training.judging.policy import Policy

    users_policy = Policy.load(policy) if policy else None
    lines = calibrator.calibrate(model, labelled, output, limits, overwrite, users_policy, **engine_settings)
    print(*lines, "", f"Wrote {output}.", f"Next: turnout serve {output}", sep="\n")
