"""The model card in a decider's folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from textwrap import indent

from huggingface_hub import ModelCard, ModelCardData

from turnout.heads.checkpoint.folder import ADAPTER, Manifest

TEMPLATE = """\
---
{{ card_data }}
---

# {{ name }}

A Turnout decider: a `{{ manifest.head }}` head
{%- if has_adapter %} and a LoRA adapter{% endif %} on
{%- if manifest.depth %} the first {{ manifest.depth }} layers of{% endif %}
{%- if manifest.head == "patches" %} the vision tower of{% endif %} `{{ manifest.base.name }}`
{%- if manifest.base.revision %} at revision `{{ manifest.base.revision }}`{% endif -%}
. The base's licence applies to it.

Serve it with `turnout serve {{ name }}`. Its thresholds hold for {{ holds_for }}.
{% for title, text in sections.items() %}
## {{ title }}

{{ text }}
{% endfor %}"""


def write_card(
    directory: Path,
    manifest: Manifest,
    sections: Mapping[str, Iterable[str]],
    holds_for: str = "traffic like its calibration cases",
) -> None:
    """`sections` gives the lines of text under each heading."""
    is_on_the_hub = manifest.base.revision is not None  # The Hub refuses a card whose base is a local path.
    card = ModelCard.from_template(
        ModelCardData(tags=["turnout", "decision-model"], base_model=manifest.base.name if is_on_the_hub else None),
        template_str=TEMPLATE,
        name=directory.name,
        manifest=manifest,
        holds_for=holds_for,
        has_adapter=ADAPTER in manifest.files,
        sections={title: _as_code_block(lines) for title, lines in sections.items()},
    )
    card.save(directory / "README.md")


def _as_code_block(lines: Iterable[str]) -> str:
    """So that a question's name is never read as markup. Text can close a fence, but cannot undo an indent."""
    return indent("\n".join(lines), "    ")
