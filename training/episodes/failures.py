"""The rules for what became of a tool call, judged by its result.

An agent's state shows the verdict, so stored deciders depend on these rules. A change to one needs a new version of
the state.
"""

import ast
import re
import warnings
from enum import Enum
from typing import Any

import re2
from pydantic_core import from_json

from turnout.training.episodes.episode import Message


class Verdict(Enum):
    """Each value is the key under which a state shows such a result."""

    WORKED = "result"
    FAILED = "error"
    REJECTED = "rejected"  # The user refused the call, so it never ran.
    UNFINISHED = "unfinished"  # It was cancelled or interrupted, or it is still running.


PATTERN_OF_VERSION_1 = (
    r"(?i)\A\W{0,3}(?:(?:error|exception|fatal)\b(?!\W{1,4}(?:null|none|false)\b|\W{1,3}\"\"|\ (?:rate|count|log))"
    r"|failed\ to\b|traceback\b|an\ error\ occurred|tool_use_error|[\w.]{1,60}(?:error|exception)[:(])"
    r"|\bTraceback\ \(most\ recent|:\ (?:command\ not\ found|no\ such\ file\ or\ directory|permission\ denied)"
    r"|\b(?:exit\ ?(?:code|status)|returncode)\W{1,3}[1-9]|\bfix\ the\ errors\ and\ try\ again"
)
# Python's engine is slow on that pattern, so RE2 first looks for what any match must contain.
_MAY_MATCH_VERSION_1 = re2.compile(
    rb"(?i)error|exception|fatal|failed to|traceback|not found|no such|denied|exit|returncode"
)

# What Claude Code, Codex CLI and mini-swe-agent write in place of a result.
_REJECTED = re.compile(
    r"(?:Error: )?The user doesn't want to (?:proceed with this tool use|take this action)"
    r"|Permission for this tool use was denied"
    r"|Commands? not executed\. The user rejected"
    r"|(?:exec command|patch) rejected by user"
    r"|\w+ failed[^\n]{0,2000}Rejected\(\W*[\w ]*rejected by user"
)
_REASON_FOR_REJECTING = re.compile(r"the user said:\s*(.*)", re.DOTALL)
_UNFINISHED = re.compile(
    r"(?:<tool_use_error>)?(?:Sibling tool call errored|Cancelled: parallel tool call)"
    r"|\[Request interrupted by user|\[Tool call (?:did not complete|not completed|interrupted|skipped)"
    r"|(?:Wall time: [^\n]*\n)?aborted(?: by user| before|\Z)"
    r"|(?:Chunk ID: \w+\n)?Wall time: [^\n]*\nProcess running with session ID|Script running with cell ID"
    r'|\{"error": ?"\[Operation Cancelled\]'  # Gemini CLI.
    r'|(?:<exception>|\{\s*"returncode": -1,\s*"output": "",\s*"exception_info": ")action was not executed'
)

# An exit code that the harness reports, in the first or last lines. One in between is part of the output.
_EXIT_CODE_AT_START = re.compile(
    r"(?i)\s*(?:(?:chunk id|wall time): [^\n]*\n){0,2}"
    r"(?:(?:process|command) exited with (?:exit )?(?:code|status)|exit[ _]?(?:code|status)|<?return[ _]?code)"
    r"[>:= ]{1,3}(-?\d{1,10})\b"
)
_EXIT_CODE_AT_END = re.compile(
    r"(?i)(?:^|\n)[\[(<]?(?:(?:the )?(?:process|command) (?:exited|finished|completed|failed) with (?:exit )?"
    r"(?:code|status)|exit[ _]?(?:code|status)|return[ _]?code)[>:= ]{1,3}(-?\d{1,10})(?:</\w+>|[.\])]{0,2})\s*\Z"
)
LAST_LINE_CHARS = 120

_STARTS_LIKE_AN_ERROR = re.compile(
    r"(?i)\W{0,3}(?:(?:error|exception|fatal)\b"
    # Not an empty field, a statistic or a file's name.
    r"(?!\W{1,4}(?:null|none|false)\b|\W{1,3}\"\"|\ (?:rate|count|log|handling)|\.\w|/|',)"
    r"|failed\ to\b|traceback\b(?!\.\w)|an\ error\ occurred|tool_use_error"
    r"|[\w.]{1,60}(?:error|exception):|[\w.]{0,60}\w(?:error|exception)\("
    r"|(?:\w{1,40}_\w{1,40}\ (?:\w+\ )?)failed(?::|\ for\b)|failed\ in\ sandbox|script\ failed\b"  # Codex CLI.
    r"|(?:sql|sqlite|database|db|query|api|http|network|connection|validation|syntax|runtime|execution|tool"
    r"|internal|server|unexpected)\ error(?:\ \(?\d{1,5}\)?)?:"  # What failed, named before the word.
    r"|(?:mcp|tool\ call)\ error\b|command\ timed\ out\b|execution\ timed\ out\b|the\ last\ command\ <command>"
    # The editors of SWE-agent and OpenHands.
    r"|your\ proposed\ edit\ has\ introduced|your\ edit\ was\ not\ applied|no\ replacement\ was\ performed"
    r"|invalid\ `\w+`|parameter\ `\w+`\ is\ required|file\ already\ exists\ at:"
    r"|the\ (?:path|parent\ directory)\ \S+\ (?:does\ not\ exist|is\ a\ directory|is\ not\ an\ absolute)"
    r"|(?:file|directory)\ \S+\ not\ found\W*\Z|the\ command\ '[^\n]*'\ was\ cancelled\ because)"
)
# Each must start or end a line, since source code and search results mention errors in the middle of theirs.
# In JSON, a line break is a backslash and an n, and a quotation mark ends the text.
_HAS_AN_ERROR_LINE = re2.compile(
    rb'(?im)(?:^|\\n|: ?")Traceback \(most recent call last\)'
    rb"|: (?:command not found|no such file or directory|permission denied)(?:\r?$|\\n|\"[,}]|: | \(os error)"
    rb"|returned non-zero exit status \d|^exit status [1-9]\d*\r?$|fix the errors and try again"
)

# Fields of a result that is an object, in lower case and without underscores.
_MAY_REPORT = re2.compile(rb"(?i)error|exception|fail|success|succeeded|\bok\b|status|exit|return|traceback|no such")
_SUCCESS_FIELDS = {"success", "succeeded", "issuccess", "successful", "ok"}
_EXIT_CODE_FIELDS = {"exitcode", "exitstatus", "returncode"}
_ERROR_FIELDS = {"error", "errormessage", "errormsg", "exception"}
_STATUS_FIELDS = {"status", "statuscode", "httpstatus", "responsestatus", "resultstatus", "executionstatus"}
_EXPLAINING_FIELDS = {"message", "reason", "detail", "details", "code", "errorcode", "errortype"}
_WRAPPING_FIELDS = ("result", "response", "output", "content")
MAX_PYTHON_LITERAL_CHARS = 4000  # Python's parser is slow.


def verdict_of_version_1(result: Message, pattern: str | None) -> Verdict:
    if result.failed is not None:
        failed = result.failed
    elif pattern is None and not _MAY_MATCH_VERSION_1.search(_utf8(result.text)):
        failed = False
    else:
        failed = bool(re.search(PATTERN_OF_VERSION_1 if pattern is None else pattern, result.text))
    return Verdict.FAILED if failed else Verdict.WORKED


def verdict(result: Message, pattern: str | None) -> Verdict:
    """`pattern` replaces the built-in rule for results that have no flag."""
    text = result.text
    if _REJECTED.match(text):
        return Verdict.REJECTED
    if _UNFINISHED.match(text):
        return Verdict.UNFINISHED
    if pattern is not None:
        failed = bool(re.search(pattern, text)) if result.failed is None else result.failed
    elif result.failed is None:
        failed = _reads_as_failure(text)
    else:
        # A flag of success often means only that no exception was raised, so a tool's own report of failure counts.
        failed = result.failed or bool(_reported_failure(_as_object(text)))
    return Verdict.FAILED if failed else Verdict.WORKED


def reason_for_rejecting(text: str) -> str:
    """The user's own words in a rejected call's result, if there are any. The rest of it is always the same."""
    reason = _REASON_FOR_REJECTING.search(text)
    return reason[1] if reason else ""


def _reads_as_failure(text: str) -> bool:
    if (fields := _as_object(text)) is not None:
        if (reported := _reported_failure(fields)) is not None:
            return reported
        if len(fields) == 1 and isinstance(inner := _wrapped_value(fields), str):
            return _reads_as_failure(inner)
    elif exit_code := _EXIT_CODE_AT_START.match(text) or _EXIT_CODE_AT_END.search(text[-LAST_LINE_CHARS:]):
        return int(exit_code[1]) != 0
    elif _STARTS_LIKE_AN_ERROR.match(text):
        return True
    return bool(_HAS_AN_ERROR_LINE.search(_utf8(text)))


def _as_object(text: str) -> dict[Any, Any] | None:
    """A result that is a JSON object, or a dictionary as Python prints it. None if no word in it could matter."""
    if not text.lstrip().startswith("{") or not _MAY_REPORT.search(_utf8(text)):
        return None
    try:
        if text.startswith("{'") and len(text) <= MAX_PYTHON_LITERAL_CHARS:
            with warnings.catch_warnings(action="ignore"):  # Of unknown escapes.
                value = ast.literal_eval(text)
        else:
            value = from_json(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, dict) else None


def _reported_failure(result: Any) -> bool | None:
    """What an object says of the call that returned it. None if it says nothing.

    Only its own fields count, and those of an envelope: an error deeper inside is data that the call fetched.
    """
    if not isinstance(result, dict):
        return None
    fields = {str(name).lower().replace("_", ""): value for name, value in result.items()}
    has_only_a_status = fields.keys() <= _STATUS_FIELDS | _EXPLAINING_FIELDS
    reports = [_field_reports_failure(name, value, has_only_a_status) for name, value in fields.items()]
    if fields.get("errors") and fields.keys() <= {"errors", "data", "extensions"}:  # GraphQL and JSON:API.
        reports.append(not fields.get("data"))
    if isinstance(metadata := fields.get("metadata"), dict) and "exit_code" in metadata:  # Codex CLI.
        reports.append(_field_reports_failure("exitcode", metadata["exit_code"], False))
    if len(fields) == 1:
        reports.append(_reported_failure(_wrapped_value(result)))
    return max((report for report in reports if report is not None), default=None)


def _field_reports_failure(name: str, value: Any, has_only_a_status: bool) -> bool | None:
    if isinstance(value, bool) and name in _SUCCESS_FIELDS:
        return not value
    if isinstance(value, bool) and name == "iserror":
        return value
    if name in _ERROR_FIELDS and not isinstance(value, float):  # A fraction is a measurement.
        return True if value and str(value).lower() not in ("none", "null", "false") else None
    if name in _EXIT_CODE_FIELDS and isinstance(value, int):
        return value != 0
    if name in _STATUS_FIELDS and isinstance(value, int):
        return True if 400 <= value < 600 else None
    if name in _STATUS_FIELDS and isinstance(value, str):
        # Beside other fields, "failed" is usually the status of what was looked up, such as a payment.
        words = ("error", "failed", "failure", "fail") if has_only_a_status else ("error",)
        return True if value.lower() in words else None
    return None


def _wrapped_value(result: dict[Any, Any]) -> Any:
    return next((result[name] for name in _WRAPPING_FIELDS if name in result), None)


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
