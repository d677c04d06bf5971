"""What kind of work a shell command does. For an agent whose only tool is a shell, that is its choice of tool."""

import re
from typing import Any

from turnout.training.episodes.episode import ToolCall
from turnout.training.episodes.values import decoded

# A line of several commands is of the first kind here that any of them has: `cd src && cat a.py && pytest` tests.
# Stored deciders depend on these names and descriptions.
COMMAND_KINDS = {
    "submit": "Hand in the work, and end the run.",
    "install": "Install packages.",
    "test": "Run a test suite.",
    "run": "Run a script, a build or another program.",
    "edit": "Create, change, move or delete files.",
    "git": "Use version control.",
    "search": "Search for files, or for text in them.",
    "read": "Show a file, a folder or other information.",
}
SHELL_TOOLS = set(
    "bash shell sh terminal exec_command shell_command local_shell execute_bash bash_command run_shell_command".split()
)
COMMAND_FIELDS = ("command", "cmd", "keystrokes")

_PROGRAMS = {
    "test": "pytest py.test tox nox jest vitest mocha rspec phpunit ctest",
    "edit": "rm mv cp mkdir rmdir touch chmod ln tee patch apply_patch",
    "git": "git gh hg svn",
    "search": "grep egrep fgrep rg ag ack find fd locate which",
    "read": "cat head tail less more nl ls tree wc sed awk diff file stat pwd echo printf sort uniq cut tr jq du",
}
_KIND_OF_PROGRAM = {program: kind for kind, programs in _PROGRAMS.items() for program in programs.split()}
_ONLY_PREPARES = set("cd export source . set unset sleep true false exit for done fi [ [[ test } )".split())
_INSTALLERS = set("pip pip3 uv conda mamba poetry npm pnpm yarn bun apt apt-get brew gem cargo go".split())

_SUBMITS = re.compile(r"\becho +\W?(?:COMPLETE_TASK_AND_SUBMIT|MINI_SWE_AGENT)_FINAL_OUTPUT")
_HEREDOC_START = re.compile(r"(?<!<)<<-?\s*['\"]?(\w+)")
_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*+'|"(?:[^"\\]|\\.)*+"|(?<!\S)#[^\n]*""", re.DOTALL)
_SEPARATOR = re.compile(r"&&|\|\|?|;|\n")
_WRITES_A_FILE = re.compile(r"(?<![\d&<>])>>?\s*(?![&>\s]|/dev/)")
# What may stand before a program's name: a variable, a keyword, or a program that only starts another.
_PREFIX = re.compile(r"\w+=.*|sudo|time|timeout|env|xargs|nohup|if|then|else|do|while|[!{(]|\d+[sm]?|-.*")
_RUNS_TESTS = re.compile(r"pytest|unittest|vitest|jest|(?:.*/)?(?:test|test:\w+|run_?tests\.\w+)")


def shell_command(call: ToolCall) -> str | None:
    """None unless this is a call of a shell."""
    if call.name.lower() not in SHELL_TOOLS:
        return None
    command: Any = decoded(call.arguments)
    if isinstance(command, dict):
        command = next((command[field] for field in COMMAND_FIELDS if field in command), None)
    if isinstance(command, list) and command:  # An argument list, often ["bash", "-lc", COMMAND].
        command = command[-1] if command[1:2] in (["-lc"], ["-c"]) else " ".join(map(str, command))
    return command if isinstance(command, str) else None


def kind_of_command(command: str) -> str | None:
    """One of `COMMAND_KINDS`, or None for a line that does none of them, such as `cd src`."""
    command = _without_heredocs(command)
    if _SUBMITS.search(command):
        return "submit"
    bare = _QUOTED_OR_COMMENT.sub(_placeholder, command)
    kinds = {_kind_of_simple_command(part) for part in _SEPARATOR.split(bare)}
    return next((kind for kind in COMMAND_KINDS if kind in kinds), None)


def _placeholder(match: re.Match[str]) -> str:
    """Quoted text counts as one word, whatever it holds."""
    return " " if match[0].startswith(("#", "\\\n")) else "_"


def _without_heredocs(command: str) -> str:
    kept, delimiter = [], None
    for line in command.split("\n"):
        if delimiter is None:
            kept.append(line)
            start = _HEREDOC_START.search(line)
            delimiter = start[1] if start else None
        elif line.strip() == delimiter:
            delimiter = None
    return "\n".join(kept)


def _kind_of_simple_command(command: str) -> str | None:
    words = command.split()
    start = next((index for index, word in enumerate(words) if not _PREFIX.fullmatch(word)), None)
    if start is None or words[start].lstrip("(") in _ONLY_PREPARES:
        return None
    path, *arguments = words[start:]
    program = path.strip("()").rpartition("/")[2]
    kind = _KIND_OF_PROGRAM.get(program)
    if program in ("sed", "perl") and any(re.match(r"-[a-zA-Z]*i|--in-place", word) for word in arguments):
        return "edit"
    if kind == "read" and _WRITES_A_FILE.search(command):
        return "edit"
    if program == "git" and arguments[:1] == ["grep"]:
        return "search"
    if kind:
        return kind
    if (program in _INSTALLERS or "pip" in arguments[:2]) and {"install", "add", "ci", "sync"} & set(arguments[:3]):
        return "install"
    return "test" if any(map(_RUNS_TESTS.fullmatch, [path, *arguments[:3]])) else "run"
