"""Finding keys, tokens and passwords in one text. heads/masking/requests.py applies this to whole requests.

Each rule has a cue, which RE2 finds in linear time, and a function that says which characters near the cue are a
secret, if any. One pass of RE2 over the text says which cues occur at all, and for most texts that is all the work.
A function that finds no secret reads only a bounded stretch, and one that finds a secret is never asked about its
characters again, so the whole stays linear.
"""

import re
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import re2

MASK = "[secret]"
MAX_ROUNDS = 8
MAX_PROSE_CHARS = 200  # A longer value is never taken for prose, and no rule looks further back than this.

# The names of secrets. They match the end of a name, so `password` covers `db_password` and `newPassword`.
_PASSWORD = r"pass(?:word|wd|phrase|code)s?|(?:\b|_)pwd|(?-i:Pwd)|_pass|(?:db|user|admin)pass"
_KEY_KINDS = (
    "api|access|secret|private|account|auth|signing|encryption|master|client|app|ssh|session|licen[cs]e|subscription"
)
_NAME = (
    rf"(?:{_PASSWORD}|secrets?|token|credentials?|(?:\b|_)(?:jwt|otp|cv[cv])|(?:\b|basic_?|http_?|proxy_?)auth"
    rf"|(?:{_KEY_KINDS})[-_ ]?keys?|(?-i:[A-Z]_KEY)|(?:api|access|auth|refresh)[-_]?tokens"
    r"|(?:\b|proxy_?|http_)authori[sz]ation|(?:\b|_)cookies?)"
    r"(?:[-_]?(?:\d\d?|value|string|header|hash|base|confirm|confirmation|old|new|prod|dev|test|live))?"
)
_PASSWORD_NAME = re.compile(_PASSWORD, re.IGNORECASE)
_MAX_NAME_WORDS = 4  # "AWS Secret Access Key" is a name. "How do I change my password" is a sentence.

# JSON inside JSON has backslashes before its quotation marks, and `\n` where a line ends.
_QUOTE = r"""\\*["']"""
_WORD_START = r"(?:\b|\\[nrt])"

_OPENING_QUOTE = re.compile(r"""\\{0,15}["']""")
# It ends at a space or a quotation mark, or at punctuation that leads on to another field, as in `token=1&page=2`.
_BARE_VALUE = re.compile(r"""(?:[^\s"'\\&,;}]|[&,;}](?![\s"'\\&}\]]|\Z|[\w .-]{1,40}[=:]))++""")
_END_OF_FIELD = re.compile(r"""[ \t]{0,8}(?:[\r\n"\\,;}#]|'(?!\w)|\Z)""")
_OPENING_OF_DATA = re.compile(r"""[\[{(]\s{0,80}(?:[\\"'\[{\d]|\w{1,40}\s?[:=])""")
_STRING_OR_BRACKET = re.compile(r"""\\*+["']|\\++|[\[\]{}()]""")
_INDENTED_KEY = re.compile(r"(?:\A|\n)(?P<indent> *)[\w.-]*\Z")
_BLOCK_OPENING = re.compile(r"(?:[|>][-+]?)?\r?\n(?P<indent> {1,200})(?=\S)")
_WORD_BEFORE = re.compile(r"([A-Za-z]+) [\w.-]*\Z")
_NOT_A_VALUE = re.compile(r"(?i)(?:null|none|true|false|undefined)(?![\w!@#$%*+-])|https?://|[={]|\$\{|\[(?!\w)")
_SPACE = re.compile(r"\s{1,200}")
_WORD = re.compile(r"[A-Z]{1,15}|[A-Za-z][a-z]{0,14}(?:[A-Z][a-z]{2,14}){0,5}")
_QUANTITY = re.compile(r"[$€£]?\d{1,3}(?:[.,]\d{1,8})?%?|\d{1,3}-[a-z]{1,12}|\d{4}-\d\d-\d\d(?:T[\d:.+Z-]{5,24})?")

# What messages, forms and type annotations say of a secret, in the place where the secret itself could stand.
_REMARKS = frozenset(
    "invalid valid missing incorrect correct wrong bad empty blank unknown unset set reset optional ok okay yes no n/a "
    "done sent lost stolen forgotten hidden weak strong pending active inactive present absent error failure success "
    "successful mismatch timeout unavailable help str string int bytes bool any token flag option argument and or "
    "to is for with".split()
)
# Words that make `password: ...` the start of a message.
_COMPLAINTS = frozenset("invalid incorrect wrong bad missing expired weak forgot forgotten lost reset change".split())


def is_secret_name(name: str) -> bool:
    """Whether a field of this name holds a secret, whatever its value. "Prior authorization" is no header."""
    if name.count(" ") >= _MAX_NAME_WORDS or name.endswith((MASK, " authorization", " Authorization")):
        return False
    return _SECRET_NAME.Match(_as_ascii(name)) is not None


def mask_text(text: str) -> str:
    """The text with `[secret]` for each secret. Masking the result again changes nothing.

    A secret with neither a known shape nor a telling name gets through.
    """
    # Taking one secret out can bring the cue of another to light, so this goes on until nothing changes.
    for _ in range(MAX_ROUNDS):
        masked = text
        for index in _cues_in(text):
            masked = _RULES[index].apply(masked)
        if masked == text:
            return text
        text = masked
    return MASK  # Only a text made for the purpose has secrets within secrets to this depth.


def may_hold_secret(text: str) -> bool:
    """A quick test. If it is false of some lines, `mask_text` leaves each of those lines as it is."""
    return bool(_cues_in(text))


def _cues_in(text: str) -> list[int]:
    return sorted(_ALL_CUES.Match(_as_ascii(text)) or ())


def _as_ascii(text: str) -> bytes:
    """One byte for each character, so that RE2's offsets are also offsets into the text."""
    return text.encode("ascii", errors="replace")


@dataclass(frozen=True)
class _Cue:
    """Where a rule's pattern matched. `start` and `end` are those of the pattern's one group."""

    text: str
    start: int
    end: int
    match_end: int

    @property
    def group(self) -> str:
        return self.text[self.start : self.end]

    @property
    def before(self) -> str:
        return self.text[max(0, self.start - MAX_PROSE_CHARS) : self.start]


@dataclass(frozen=True)
class _Secret:
    start: int
    end: int
    replacement: str = MASK


class _Rule:
    def __init__(self, cue: str, find_secret: Callable[[_Cue], _Secret | None]) -> None:
        self.cue = cue
        self._pattern = re2.compile(cue.encode())
        self._find_secret = find_secret

    def apply(self, text: str) -> str:
        searched = _as_ascii(text)
        pieces: list[str] = []
        copied_to = position = 0
        while match := self._pattern.search(searched, position):
            position = match.end()
            if secret := self._find_secret(_Cue(text, match.start(1), match.end(1), match.end())):
                pieces += [text[copied_to : secret.start], secret.replacement]
                copied_to = secret.end
                position = max(position, secret.end)
        return "".join(pieces) + text[copied_to:]


def _reads_as_words(value: str) -> bool:
    """True of `expired`, `not-found`, `ExpiredSignatureError` and `0.02`; false of `hunter22` and `xKqPzW`."""
    if len(value) > MAX_PROSE_CHARS:
        return False
    value = value.strip(".,:;!?()<>*`")
    if _QUANTITY.fullmatch(value):
        return True
    words = re.split(r"[-_./\[\]()]", value)
    return all(_WORD.fullmatch(word) or _is_foreign_word(word) for word in words if word)


def _is_foreign_word(word: str) -> bool:
    return not word.isascii() and not any(character.isdigit() for character in word)


def _looks_secret(value: str, name: str = "") -> bool:
    shortest = 4 if _PASSWORD_NAME.search(name) else 6
    return len(value) >= shortest and not _reads_as_words(value)


def _is_remark(value: str) -> bool:
    word = value.strip(".:!?()<>*`").lower()
    return not word or word in _REMARKS or (word.isalpha() and word.endswith("ed"))


def _is_in_sentence(cue: _Cue) -> bool:
    """As `token` is in "Invalid token: expired". People do write "wifi password: tulip", so passwords need more."""
    word = _WORD_BEFORE.search(cue.before[-60:])
    return word is not None and (word[1].lower() in _COMPLAINTS or not _PASSWORD_NAME.search(cue.group))


def _after_name(cue: _Cue) -> _Secret | None:
    """The value in `password=...`, `"api_key": ...` or `token: ...`, unless that is a sentence."""
    text, start = cue.text, cue.match_end
    separator = text[cue.end : start]
    name_quote = _OPENING_QUOTE.match(separator)
    is_assignment = separator.endswith("=")  # With no space after it, as in a URL or a shell.
    if name_quote and (space := _SPACE.match(text, start)):  # JSON may break the line after a colon.
        start = space.end()
    is_working_directory = cue.group == "PWD" and text.startswith("/", start)
    if text.startswith(MASK, start) or is_working_directory:
        return None
    if _OPENING_QUOTE.match(text, start):
        secret = _quoted_value(text, start)
        if secret and not name_quote and "=" not in separator and _is_in_sentence(cue):
            quoted = text[secret.start : secret.end]
            if len(quoted) <= MAX_PROSE_CHARS and not any(_looks_secret(word, cue.group) for word in quoted.split()):
                return None
        return secret
    # In JSON, what replaces a number or an object is a string, so that the text is still JSON.
    as_string = f"{name_quote[0]}{MASK}{name_quote[0]}" if name_quote else MASK
    if _OPENING_OF_DATA.match(text, start) and (name_quote or is_assignment or not _is_in_sentence(cue)):
        return _Secret(start, _end_of_brackets(text, start), as_string)
    if separator.strip() == ":" and _BLOCK_OPENING.match(text, start):
        return _indented_block(cue)
    if _NOT_A_VALUE.match(text, start) or not (bare := _BARE_VALUE.match(text, start)):
        return None
    if name_quote and (number := re.match(r"-?\d[\d.eE+-]*(?=\W|\Z)", bare[0])):
        return _Secret(start, start + number.end(), as_string)
    fills_its_field = _END_OF_FIELD.match(text, bare.end()) and not name_quote and not _is_in_sentence(cue)
    if is_assignment or _looks_secret(bare[0], cue.group) or (fills_its_field and not _is_remark(bare[0])):
        return _Secret(*bare.span())
    return None


def _quoted_value(text: str, start: int) -> _Secret | None:
    """What is between the quotation marks that open at `start`."""
    opening = _OPENING_QUOTE.match(text, start)
    assert opening
    if text.startswith(MASK, opening.end()):
        return None
    end = _closing_quote(text, opening)
    return _Secret(opening.end(), end) if end > opening.end() else None


def _closing_quote(text: str, opening: re.Match[str]) -> int:
    """Where the string's closing mark begins or, if it has none, where its line ends."""
    mark, backslashes = opening[0][-1], len(opening[0]) - 1
    # Each level of nesting doubles the backslashes that are content, and adds one before each mark.
    per_backslash = 2 * (backslashes + 1)
    for found in re.compile(rf"\\*+{mark}|\\++|\n").finditer(text, opening.end()):
        if found[0] == "\n":
            return found.start()
        if found[0].endswith(mark) and (len(found[0]) - 1) % per_backslash <= backslashes:
            return max(found.start(), found.end() - len(opening[0]))
    return len(text)


def _end_of_brackets(text: str, start: int) -> int:
    """Just after the bracket that closes the one at `start`. If the text was cut short, its end."""
    depth, position = 0, start
    while found := _STRING_OR_BRACKET.search(text, position):
        position = found.end()
        if opening := _OPENING_QUOTE.match(text, found.start()):
            position = _closing_quote(text, opening) + len(opening[0])
        elif found[0] in "[{(":
            depth += 1
        elif found[0] in "]})":
            depth -= 1
            if depth == 0:
                return position
    return len(text)


def _indented_block(cue: _Cue) -> _Secret | None:
    """YAML's nested value: the lines below a key that are indented further than it."""
    key, opening = _INDENTED_KEY.search(cue.before), _BLOCK_OPENING.match(cue.text, cue.match_end)
    if not key or not opening or len(opening["indent"]) <= len(key["indent"]):
        return None
    if cue.text.startswith(MASK, opening.end()):
        return None
    next_key = re.compile(rf"\r?\n(?! {{{len(key['indent']) + 1}}})").search(cue.text, opening.end())
    return _Secret(opening.end(), next_key.start() if next_key else len(cue.text))


def _next_argument(cue: _Cue) -> _Secret | None:
    """The value of a command's option, as in `--password ...`."""
    text, start = cue.text, cue.match_end
    if _OPENING_QUOTE.match(text, start):
        return _quoted_value(text, start)
    if text.startswith((MASK, "-"), start) or not (bare := _BARE_VALUE.match(text, start)):
        return None
    return None if len(bare[0]) <= MAX_PROSE_CHARS and _is_remark(bare[0]) else _Secret(*bare.span())


def _argument_of(command: str) -> Callable[[_Cue], _Secret | None]:
    """For an option that holds a password in this command, and something else in others."""
    return lambda cue: _next_argument(cue) if command in cue.before.rpartition("\n")[2] else None


def _group(cue: _Cue) -> _Secret | None:
    return None if cue.group.startswith(MASK) else _Secret(cue.start, cue.end)


def _group_unless_words(cue: _Cue) -> _Secret | None:
    return _group(cue) if _looks_secret(cue.group) else None


def _after_scheme(cue: _Cue) -> _Secret | None:
    """The credential in `Bearer ...`. One plain word is prose, as in "bearer bonds", unless it ends a header."""
    is_compound = re.search(r"\w[-_.=+/]\w", cue.group) and len(cue.group) >= 8
    ends_header = "authorization:" in cue.before[-30:].lower() and _END_OF_FIELD.match(cue.text, cue.end)
    return _group(cue) if is_compound or (ends_header and not _is_remark(cue.group)) else _group_unless_words(cue)


def _prefixed_key(cue: _Cue) -> _Secret | None:
    """Short prefixes also begin ordinary names, such as `pk_customer_addresses` and `hf_hub_download_timeout`."""
    return None if _reads_as_words(cue.group) else _group(cue)


def _basic_credentials(cue: _Cue) -> _Secret | None:
    """`Basic` is an everyday word, so what follows it must be `user:password` in base64."""
    try:
        decoded = b64decode(cue.group + "==").decode()
    except ValueError:
        return None
    return _group(cue) if ":" in decoded and decoded.isprintable() else None


def _private_key(cue: _Cue) -> _Secret:
    closing = re.compile(r"-----END[A-Z ]{0,40}-----").search(cue.text, cue.end)
    return _Secret(cue.start, closing.end() if closing else len(cue.text))


_SCHEMES = "basic|bearer|token|bot|key|api-?key|negotiate|ntlm|oauth|ssws"
# The second form is a list of headers or variables: `"name": "Authorization", "value": ...`.
_SEPARATOR = (
    rf"(?:{_QUOTE})?(?:\]|,?\s+(?:{_QUOTE})?value(?:{_QUOTE})?|,{_QUOTE}value{_QUOTE})? {{0,3}}(?:=>|:=|[:=])[ \t]*"
)

# In this order: a private key has spaces in it, and a value that has a name is masked whole, before its parts are.
_RULES = (
    _Rule(r"(-----BEGIN[A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,9}-----)", _private_key),
    _Rule(r"""(?i)cookie: *([\w.-]+=[^\s"'\\;]*(?:; ?[\w.-]+=[^\s"'\\;]*)*)""", _group),
    _Rule(rf"(?i)({_NAME}){_SEPARATOR}", _after_name),
    _Rule(rf"(?i)<[\w:-]*?{_NAME}>([^<\n]+)</", _group),
    _Rule(rf"(?i)(--[a-z-]*?{_NAME})(?: +|{_QUOTE}, ?)", _next_argument),
    _Rule(rf"""( (?:-u|--user) (?:{_QUOTE})?[^\s:]+:)""", _argument_of("curl")),
    _Rule(r"( -p)", _argument_of("mysql")),
    _Rule(r"""://[^\s:/@"]*:([^\s/"]+)@""", _group),
    _Rule(rf"""(?i)(?:{_PASSWORD}|token|secret|api[-_ ]?key) is:? (?:{_QUOTE})?([^\s"'\\]+)""", _group_unless_words),
    _Rule(rf"""(?i)\bpass(?:{_QUOTE})? ?[:=] ?(?:{_QUOTE})?([^\s"'\\,;&}}]+)""", _group_unless_words),
    _Rule(rf"(?i)(?:{_WORD_START}bearer|authorization: *(?:{_SCHEMES})) +([\w.~+/=:-]+)", _after_scheme),
    _Rule(rf"(?i){_WORD_START}basic +([a-z\d+/]{{4,}}=*)", _basic_credentials),
    _Rule(
        rf"{_WORD_START}([spr]k[-_][\w-]{{16,}}|(?:gh[pousr]|github_pat|hf|gsk|npm|whsec|dop_v1|r8)_\w{{20,}}"
        r"|(?:glpat|xox[a-z]|xapp|xai|pypi)-[\w-]{16,})",
        _prefixed_key,
    ),
    _Rule(rf"{_WORD_START}((?:AKIA|ASIA)[A-Z\d]{{16}}\w*|AIza[\w-]{{30,}}|(?:ya29|SG)\.[\w.-]{{20,}})", _group),
    _Rule(rf"{_WORD_START}(eyJ[\w-]{{8,}}\.[\w-]{{8,}}\.[\w-]*)", _group),
    _Rule(r"hooks\.slack\.com/services/([\w/]+)", _group),
)


def _any_of(patterns: list[str]) -> Any:
    """A set of patterns only says which of them match, which is much quicker than finding where."""
    cues = re2.Set.SearchSet()
    for pattern in patterns:
        cues.Add(pattern)
    cues.Compile()
    return cues


_SECRET_NAME = _any_of([rf"(?i){_NAME}[ :\]]*$"])
_ALL_CUES = _any_of([rule.cue for rule in _RULES])
