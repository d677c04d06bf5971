"""Small runs of an agent, and importing them."""

import json

from turnout.training.cases.truth import read_labelled
from turnout.training.importing.job import Import
from turnout.training.importing.step_questions import asker
from turnout.training.importing.steps import Asking


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def call(name, result, **arguments):
    """The two messages of a call and its result."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def import_files(paths, output, ask=(), outcomes=None, **options):
    """The cases, and the summary as one text."""
    asking = Asking(askers=[asker(name) for name in ask], outcomes=outcomes)
    summary = Import(paths=paths, asking=asking, **options).write(output, overwrite=True)
    return read_labelled([output]), "\n".join(summary)


def import_records(folder, records, name="runs.jsonl", **options):
    return import_files([write_lines(folder / name, records)], folder / "cases.jsonl", **options)


def labels_of(cases, question):
    return [case.labels[question] for case in cases if question in case.labels]
