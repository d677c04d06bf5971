"""What a check found, and its text, which is safe to paste in public."""

import os
import re
import textwrap
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from turnout.heads.masking.requests import mask_value

WIDTH, NAME_WIDTH, STATUS_WIDTH = 110, 15, 9
SECRET_VARIABLE = re.compile(r"KEY|TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
LEAST_SECRET_CHARACTERS = 6  # A shorter value is a switch, such as "1" or "false".
URL = re.compile(r"\b[a-z][a-z0-9+.-]*://\S+")  # A mirror's address may be private, and a download's is signed.
FOLDERS = re.compile(r"(?<![\w.>-])(?:~|\.{1,2})?/(?:[^\s/'\"]+/)+")  # All of a path but its last name.


class Status(Enum):
    PASSED = "ok"
    UNPROVEN = "unproven"  # It could not be tested, or the result shows nothing either way.
    FAILED = "FAILED"


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    advice: str = ""  # What to do, if it did not pass.


@dataclass
class Report:
    facts: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.having(Status.FAILED)

    def having(self, status: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status is status]

    def text(self) -> str:
        """The verdict, what to do about it, and the block for a bug report."""
        failed, unproven = self.having(Status.FAILED), self.having(Status.UNPROVEN)
        if failed:
            verdict = f"FAILED: {_names(failed)}."
        elif unproven:
            verdict = f"PASSED, but this run could not prove: {_names(unproven)}."
        else:
            verdict = "PASSED. This model works on this machine."
        advice = dict.fromkeys(finding.advice for finding in failed or unproven if finding.advice)

        block = [_line(name.ljust(NAME_WIDTH), value) for name, value in self.facts.items()]
        block.append("")
        for finding in self.findings:
            block.append(
                _line(finding.name.ljust(NAME_WIDTH) + finding.status.value.ljust(STATUS_WIDTH), finding.detail)
            )
        lines = [verdict, *(_line("- ", each) for each in advice), "", "To report a problem, paste this:", ""]
        return "\n".join([*lines, "```", *block, "", verdict, "```"])


def without_private(text: str) -> str:
    """Libraries' errors quote paths, addresses and sometimes keys."""
    for name, value in os.environ.items():
        for secret in value.split(",") if SECRET_VARIABLE.search(name) else ():
            if len(secret) >= LEAST_SECRET_CHARACTERS:
                text = text.replace(secret, "[secret]")
    text = URL.sub("[address]", text)
    if (home := Path.home()) != home.parent:
        text = re.sub(rf"{re.escape(str(home))}(?![\w-])", "~", text)
    return mask_value(FOLDERS.sub(".../", text))


def _names(findings: list[Finding]) -> str:
    return ", ".join(finding.name.lower() for finding in findings)


def _line(start: str, text: str) -> str:
    words = " ".join(without_private(text).split())
    return textwrap.fill(words, WIDTH, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False)
