"""The model card in a decider's folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from turnout.heads.checkpoint.folder import ADAPTER, Manifest


def write_card(directory: Path, manifest: Manifest, sections: Mapping[str, Sequence[str]]) -> None:
    base = manifest.base
    header = ["tags: [turnout, decision-model]", *([f"base_model: {json.dumps(base.name)}"] if base.revision else [])]
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# {directory.name}",
        f"A Turnout decider: a `{manifest.head}` head{' and a LoRA adapter' * (ADAPTER in manifest.files)} on "
        f"{f'the first {manifest.depth} layers of ' * bool(manifest.depth)}`{base.name}`"
        f"{f' at revision `{base.revision}`' * bool(base.revision)}. The base's licence applies to it.",
        f"Serve it with `turnout serve {directory.name}`. Its thresholds hold for traffic like its calibration cases.",
    ]
    for title, lines in sections.items():
        # Indented as code, so that a question's name is never read as markup.
        parts += [f"## {title}", "\n".join(f"    {line}" for line in "\n".join(lines).splitlines())]
    (directory / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
