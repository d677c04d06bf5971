"""Deciders that Turnout knows of, but has no prompt for.

Most are a language model's files with a few more beside them. Read as a chat model or a plain adapter, they would give
plausible wrong answers, so they are refused.
"""

import re
from typing import NamedTuple

from turnout.heads.bases.files import HEAD_FILES, Source
from turnout.heads.errors import LoadError
from turnout.heads.published.reading import file_holds, first_present


class Mark(NamedTuple):
    """A folder is this decider's if it has the file, with the text in it."""

    decider: str
    file: str
    text: str = ""


MARKS = (
    Mark("Cloudflare's Clef", "joint_head_config.json"),
    Mark("Base Labs' elephant-1 or mammoth-1", "readout.json", '"readout"'),
    Mark("H2O-Lightning", "serve_config.json", '"labels"'),
    Mark("Liquid's d1", "config.json", "modeling_d1"),
    Mark("Julia", "julia_config.json"),
    Mark("Open-Jev", "open_jev_config.json"),
    Mark("Vega", "vega_config.json"),
    Mark("Von", "marker_calibration.json"),
)
# These have no file of their own, or are copies that have lost it.
UNSUPPORTED_NAME = re.compile(r"(OneJev|StartLux-Decision|H2O-Lightning|elephant-1|mammoth-1)\b", re.IGNORECASE)
SUPPORTED_NAME = re.compile(r"(KnowLine|JevK5|Intern-Decision)\b", re.IGNORECASE)


def why_unsupported(source: Source) -> str | None:
    """For a folder that no format has claimed. None unless it is a known decider."""
    refusal = "It has a prompt of its own, which Turnout does not implement. docs/models.md lists those that it does."
    for mark in MARKS:
        if file_holds(source.path / mark.file, mark.text):
            return f"{source.name} is {mark.decider}, to judge by its {mark.file}. {refusal}"
    if first_present(source, "adapter_config.json"):  # An adapter may well be named after its base.
        return None
    name = source.short_name.rpartition("/")[2]
    otherwise = "If it is an ordinary model, serve a copy with another name."
    if found := UNSUPPORTED_NAME.match(name):
        return f"{source.name} is {found[0]}, to judge by its name. {refusal} {otherwise}"
    if found := SUPPORTED_NAME.match(name):
        lost = "but it lacks the files that say how that decider is asked. Download its whole repository."
        return f"{source.name} is {found[0]}, to judge by its name, {lost} {otherwise}"
    return None


def refuse_unsupported(source: Source) -> None:
    if reason := why_unsupported(source):
        raise LoadError(reason)
    if name := first_present(source, *HEAD_FILES, "joint_config.json"):
        raise LoadError(f"{source.name} has a {name}, but no turnout.json or other file that says how to use it.")
