"""The revisions of models on the Hub that Turnout is made for."""

# The default models, and the encoders that were checked. A name in this table means this commit, unless the user writes
# `owner/name@revision`, so that the same command gives the same answers after the makers have uploaded something else.
PINNED = {
    "Mapika/decider-4b": "585473dec4fa93f0325c2bf02dda7273b61f44c1",  # v3
    "Mapika/decider-2b": "7614a6c7ea5a047aa7d7bcfb1a0015469381c3e3",  # v12
    "ibm-granite/granite-3.3-2b-instruct": "707f574c62054322f6b5b04b6d075f0a8f05e0f0",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "sentence-transformers/all-MiniLM-L12-v2": "a50ef00143b4d5391434df20ae11632588ac25be",
    "sentence-transformers/all-mpnet-base-v2": "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "ibm-granite/granite-embedding-small-english-r2": "2ab6fa8ea2d674564defd37171ae19079b864b33",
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
