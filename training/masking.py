"""Masking keys, tokens and passwords in text."""

import re

MASK = "[secret]"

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
_HINTS = ("pass", "pwd", "secret", "token", "credential", "key", "bearer", "authorization", "://", "curl", "mysql")


def mask(text: str) -> str:
    """By pattern, so a secret with neither a known shape nor a telling name gets through."""
    text = _SHAPES.sub(MASK, text)
    lowered = text.lower()
    if not any(hint in lowered for hint in _HINTS):
        return text
    return _INTRODUCED.sub(lambda match: next(filter(None, match.groups())) + MASK, text)
