"""The revisions of models on the Hub that Turnout is made for."""

# The default models. A name in this table means this commit, unless the user writes `owner/name@revision`, so that the
# same command gives the same answers after the makers have uploaded something else.
PINNED = {
    "Mapika/decider-4b": "585473dec4fa93f0325c2bf02dda7273b61f44c1",  # v3
    "Mapika/decider-2b": "7614a6c7ea5a047aa7d7bcfb1a0015469381c3e3",  # v12
    "ibm-granite/granite-3.3-2b-instruct": "707f574c62054322f6b5b04b6d075f0a8f05e0f0",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}

# Commits whose settings are known through the code that serves them, and not from the files. That code reads no key
# that Turnout does not, so whatever else the files hold cannot change an answer.
SETTINGS_KNOWN = {
    PINNED["Mapika/decider-4b"],
    PINNED["Mapika/decider-2b"],
    "a5d0d580bb9324f0f4c07dcba5c5ca91e813e7c9",  # autotrust/JEV-35B
}


def pinned_revision(name: str) -> str | None:
    """The Hub ignores case in names, so this does too."""
    return next((commit for pinned, commit in PINNED.items() if pinned.lower() == name.lower()), None)
