"""Masking keys, tokens and passwords in text."""

import re
from collections.abc import Callable

import re2

MASK = "[secret]"


def quick_test(pattern: str) -> Callable[[str], object]:
    """Whether a text has a match. A set of one pattern only says so, which is much quicker than finding where."""
    patterns = re2.Set.SearchSet()
    patterns.Add(pattern)
    patterns.Compile()
    return lambda text: patterns.Match(text.encode(errors="replace"))


# Every repeat is bounded or possessive, so the time stays linear in the text.
_SHAPES = re.compile(
    r"""
      -----BEGIN[A-Z\ ]{0,30}PRIVATE\ KEY[A-Z\ ]{0,9}-----(?:[^-]++|-(?!----END))*+(?:-----END[A-Z\ ]{0,40}-----)?
    | \b(?: (?:sk|pk|rk)[-_](?=[\w-]{0,60}\d|[\w-]{32})[\w-]{16,}+
          | (?:gh[pousr]|github_pat|hf|gsk|npm|whsec|dop_v1|r8)_(?=\w{0,60}[A-Z\d]|[a-z]{30})\w{20,}+
          | (?:glpat|xox[a-z]|xapp|xai|pypi)-[\w-]{16,}+
          | (?:AKIA|ASIA)[A-Z\d]{16}
          | AIza[\w-]{30,}+
          | (?:ya29|SG)\.[\w.-]{20,}+
          | eyJ[\w-]{8,4000}+\.[\w-]{8,}+\.[\w-]*+ )
    | (?<=hooks\.slack\.com/services/)[\w/]++
    """,
    re.VERBOSE,
)
_NAME = r"""(?: pass(?:word|wd|phrase) | (?<![a-z])pwd | _pass | secret | token | credentials?
              | (?:api|access|secret|private|account|auth|signing|encryption)[-_\ ]?key )"""
# Each pattern's first group is what introduces the secret, and is kept.
_INTRODUCED = re.compile(
    rf"""
      ( {_NAME} \\*+["']? \ {{0,3}} (?:=>|[:=]) \ {{0,3}} (?P<quote>\\*+["']) )
        (?:(?!(?P=quote))(?:\\.|[^\n])){{1,4000}}+
    | ( {_NAME} \\*+["']? \ {{0,3}} [:=] \ {{0,3}} | --(?:password|token|secret|api-key)\ + )
        (?!(?:null|none|true|false)\b) [^\s"'\\&,;{{}}\[\]=] [^\s"'\\&,;}}]*+
    | ( (?:password|passphrase)\ is:?\ ["']? ) (?=\S{{0,60}}[\d!@\#$%]) [^\s"']++
    | ( \bbearer\ + | authorization\\*+["']?:\ *\\*+["']?(?:basic|token)\ + )
        (?=[a-z]{{0,60}}[\d_.=+/-]|[a-z]{{16}}) [\w.~+/=-]{{8,}}+
    | ( ://[^\s:/@]{{0,100}}+: ) [^\s/]{{1,200}}(?=@)
    | ( \bcurl\b[^\n]{{0,200}}?\ (?:-u|--user)\ ["']?[^\s:]{{1,100}}+: | \bmysql\w*+\b[^\n]{{0,200}}?\ -p ) [^\s"']++
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Python's engine reads those at a few megabytes a second, so RE2 first looks for what any match must contain.
_MAY_HAVE_SHAPE = quick_test(
    r"-----BEGIN|\b(?:[spr]k[-_]|(?:gh[pousr]|github_pat|hf|gsk|npm|whsec|dop_v1|r8)_|(?:glpat|xox[a-z]|xapp|xai|pypi)-"
    r"|AKIA|ASIA|AIza|ya29\.|SG\.|eyJ)|hooks\.slack\.com/"
)
_MAY_BE_INTRODUCED = quick_test(
    r"""(?i)(?:pass(?:word|wd|phrase)?|pwd|secret|token|credentials?|key)\\*["']? {0,3}[:=]"""
    r"|--(?:password|token|secret|api-key) |pass(?:word|phrase) is|bearer |authorization|://[^/@:]*:|curl|mysql"
)


def mask(text: str) -> str:
    """By pattern, so a secret with neither a known shape nor a telling name gets through."""
    if _MAY_HAVE_SHAPE(text):
        text = _SHAPES.sub(MASK, text)
    if _MAY_BE_INTRODUCED(text):
        text = _INTRODUCED.sub(lambda match: next(filter(None, match.groups())) + MASK, text)
    return text
