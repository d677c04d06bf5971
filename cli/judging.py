"""`turnout review` and `eval`"""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from turnout.cli.options import (
    GATE_FAILED,
    SERVER_ONLY,
    Encoding,
    ImageColumn,
    Overwrite,
    QuestionsFile,
    Sheets,
    TextColumns,
    check_report_path,
    engine_options,
)


@engine_options(without=[*SERVER_ONLY, "cache_gib"])
def review(
    model: Annotated[str, Argument(help="A Hub id or a folder.")],
    cases: Annotated[list[Path], Argument(help="Files of cases, with labels or without, or unlabelled tables.")],
    output: Annotated[Path, Option("--output", "-o", help="The table to write: .xlsx, .csv or .tsv.")] = Path(
        "review.xlsx"
    ),
    to_label: Annotated[int, Option(min=0, help="How many of the unlabelled cases to list.")] = 200,
    encoder: Annotated[
        str | None,
        Option(help="Judges the cases that the decider learned from. The default is its own, or one for the language."),
    ] = None,
    text_columns: TextColumns = None,
    image_column: ImageColumn = None,
    questions: QuestionsFile = None,
    sheets: Sheets = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    **engine_settings: Any,
) -> None:
    """List a decider's mistakes, the labels that are probably wrong, and the cases to label next."""
    from turnout.training.importing.readers.review import NEW_LABEL
    from turnout.training.importing.readers.table import FileOptions
    from turnout.training.reviewing.inputs import read_for_review
    from turnout.training.reviewing.sheet import check_sheet, write_sheet

    check_sheet(output, overwrite, inputs=cases)
    files = FileOptions(encoding=encoding, sheets=sheets or ())
    given, notes = read_for_review(cases, model, text_columns or (), questions, files, image_column)

    from turnout.training.reviewing import review as reviewer

    entries, lines = reviewer.review(model, given, to_label, encoder, **engine_settings)
    print(*notes, *lines, sep="\n")
    if not entries:
        print("There is nothing to review, so no table was written.")
        return
    write_sheet(entries, output)
    print(f"Wrote {output}. Fill in {NEW_LABEL} where a label is wrong or missing.")
    print(f"Next: turnout import {output} -o reviewed.jsonl, and train on that with the earlier cases.")


@engine_options(without=[*SERVER_ONLY, "cache_gib"])
def eval_(
    models: Annotated[list[str], Argument(metavar="MODEL_OR_URL...", help="Hub ids, folders, or URL[#MODEL].")],
    cases: Annotated[Path, Option(help="Labelled cases.")],
    json_file: Annotated[Path | None, Option("--json", help="Also write the figures here.")] = None,
    html: Annotated[Path | None, Option(help="Also write a report here. It quotes some cases.")] = None,
    changes: Annotated[
        Path | None, Option(help="For two deciders: write the cases that changed to this .xlsx, .csv or .tsv file.")
    ] = None,
    max_loss: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="RATE",
            help="For two deciders: exit with 3 unless the second is shown to lose at most this much accuracy on each "
            "question, such as 0.02.",
        ),
    ] = None,
    policy: Annotated[
        str | None,
        Option(metavar="FILE.py:function", help="Also judge this function, which turns the answers into an action."),
    ] = None,
    ngrams: Annotated[
        bool, Option(help="Fit a linear model on the words, as a baseline. It takes a while on many cases.")
    ] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the table of --changes if it exists.")] = False,
    key: Annotated[
        list[str] | None, Option(metavar="URL=VARIABLE", help="Send this URL the API key in that variable. Repeatable.")
    ] = None,
    **engine_settings: Any,
) -> None:
    """Measure deciders side by side, on this machine or behind any compatible URL."""
    from turnout.training.cases.corrections import with_corrections
    from turnout.training.cases.truth import read_labelled
    from turnout.training.reviewing.sheet import check_sheet, write_sheet

    keys = {url: os.environ.get(variable) for url, _, variable in (pair.rpartition("=") for pair in key or ())}
    if not all(url in models and value for url, value in keys.items()):
        raise BadParameter(
            "Give one of the URLs as written, then the name of a variable that is set.", param_hint="--key"
        )
    for path in filter(None, (json_file, html)):
        check_report_path(path)
        if path.resolve() == cases.resolve():
            raise BadParameter(f"{path} is the file of cases.")
    if len(models) != 2 and (changes or max_loss is not None):
        raise BadParameter("--max-loss and --changes take two deciders: the one in use, and then the new one.")
    if changes:
        check_sheet(changes, overwrite, inputs=[cases])
    labelled = with_corrections(read_labelled([cases]))

    from turnout.training.judging.evaluate import evaluate_each
    from turnout.training.judging.paired import Comparison
    from turnout.training.judging.policy import Policy
    from turnout.training.judging.report import as_html, as_lines, policy_lines, verdict_lines
    from turnout.training.matching.baseline import NGramBaseline
    from turnout.training.reviewing.changes import changed_entries

    users_policy = Policy.load(policy) if policy else None
    baseline = NGramBaseline.on(labelled) if ngrams else None
    first, *others = evaluate_each(models, labelled, keys, baseline, users_policy, **engine_settings)
    results, quoting = [first.result], [first.with_quotes()]
    for other in others:
        comparison = Comparison(first, other)
        figures = comparison.figures(max_loss)
        results.append(other.result | {"comparison": figures})
        quoting.append(other.with_quotes() | {"comparison": figures | {"changes": comparison.quoted_changes()}})
        if changes:
            write_sheet(changed_entries(comparison), changes)
    print(*as_lines(results), *verdict_lines(results), *policy_lines(results), sep="\n")
    if json_file:
        json_file.write_text(json.dumps(results, indent=1), encoding="utf-8")
    if html:
        html.write_text(as_html(quoting), encoding="utf-8")
    if max_loss is not None and results[1]["comparison"]["gate"]["objections"]:
        raise Exit(GATE_FAILED)
