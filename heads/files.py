"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from turnout.heads.errors import LoadError

HUB_ID = r"\w[\w.-]*/[\w.-]+"

# No code and no pickles are ever downloaded.
WANTED = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.yaml"]
UNWANTED = ["*/*", "consolidated*"]

# These deciders have a prompt and a head of their own. Read as chat models, they give plausible wrong answers.
FOREIGN = {
    "judge_config.json": "JEV",
    "decider_config.json": "decider",
    "decision_config.json": "d3 or pplx-decider",
    "decision.json": "transformers decision",
    "strands_decider_config.json": "strands-decider",
    "hobson_config.json": "strands-decider",
    "thresholds.json": "AgentDecision",
}


@dataclass(frozen=True)
class Source:
    name: str  # A Hub id, or a folder's absolute path.
    revision: str | None  # The Hub commit; None for a folder.
    path: Path

    @property
    def short_name(self) -> str:
        """What replies call it. A folder's place on the disk is nobody else's business."""
        return self.name if self.revision else self.path.name


def locate(model: str | Path, revision: str | None = None) -> Source:
    folder = Path(model).expanduser()
    if folder.is_dir():
        source = Source(str(folder.resolve()), None, folder.resolve())
    elif not re.fullmatch(HUB_ID, str(model)):
        raise LoadError(f"{model} is neither a folder nor a Hub id of the form owner/name.")
    else:
        try:
            path = Path(
                snapshot_download(str(model), revision=revision, allow_patterns=WANTED, ignore_patterns=UNWANTED)
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"{model} is not a folder, and the Hub did not supply it: {error}") from None
        source = Source(str(model), path.name, path)
    for marker, kind in FOREIGN.items():
        if (source.path / marker).exists():
            raise LoadError(f"{model} is a {kind} checkpoint (it has {marker}), which Turnout cannot load.")
    return source
