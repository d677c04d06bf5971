"""A base: a whole model, which may be served as it is, and on which adapters and our own folders are built."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Literal

from turnout.heads.bases.encoder import read_encoder
from turnout.heads.bases.files import Source, joint_digest
from turnout.heads.bases.temperatures import ShippedTemperature
from turnout.heads.bases.tower import TowerCheckpoint, find_tower
from turnout.heads.formats.encoder_texts import EncoderSettings
from turnout.heads.formats.format import Format, OutputRows
from turnout.heads.formats.image_layouts import ImageLayout
from turnout.heads.formats.vocabulary import NO_TOWER, NoImages, Vocabulary

# The rules by which a published decider's files become logits. What was trained or calibrated under one set holds
# under no other, so a folder of ours records its own.
# 1: Turnout 0.1 and 0.2. Every temperature applies as it was shipped, and `BaseCheckpoint.objections` are passed over.
# 2: a temperature under 0.5 is replaced, JEV's list states are joined, and a Qwen tokenizer is the one that its folder
#    names.
BaseRules = Literal[1, 2]
CURRENT_RULES: BaseRules = 2


@dataclass(frozen=True, kw_only=True)
class BaseCheckpoint:
    """With the defaults it is a stock chat model. A published decider sets `kind` and `format`.

    An encoder, such as BERT, sets `encoder`. A decider that was published on one sets all three.
    """

    source: Source  # What the user named.
    weights: Source  # The backbone's config.json and tensors.
    # If `weights` holds more than the backbone: the folder of its config.json, which is also its tensors' prefix.
    backbone_inside: str | None = None
    tokenizer: Path
    kind: str | None = None
    format: Callable[[BaseRules, Vocabulary, OutputRows], Format] | None = None
    adapter: Path | None = None  # The makers' own LoRA, which counts as part of the weights.
    files: tuple[Path, ...] = ()  # The settings and heads that `format` or `encoder` rests on.
    has_lm_head: bool = True
    window: int | None = None  # The most tokens that its makers read.
    known_licence: str | None = None  # For a copy that has lost its card.
    temperatures: tuple[ShippedTemperature, ...] = ()  # Those that `format` divides by.
    objections: tuple[str, ...] = ()  # Why its answers might not be its makers'. Each is a message for the user.
    encoder: EncoderSettings | None = None
    # Where to look for a vision tower, if `format` has a place for images. It is no part of `digest`, so that what was
    # built on the text model alone still holds.
    tower_source: Source | None = None

    @classmethod
    def stock(cls, source: Source) -> "BaseCheckpoint":
        """A chat model or an encoder, as its config.json says."""
        encoder, files = read_encoder(source) or (None, ())
        return cls(
            source=source,
            weights=source,
            tokenizer=source.path,
            encoder=encoder,
            files=files,
            tower_source=None if encoder else source,
        )

    @cached_property
    def tower(self) -> TowerCheckpoint | NoImages:
        """The one that its small files describe. `images` says whether its weights are there too."""
        return find_tower(self.tower_source) if self.tower_source else NO_TOWER

    @cached_property
    def images(self) -> ImageLayout | NoImages:
        """How it takes images, or why it takes none. It downloads the tower's weights if need be."""
        if isinstance(self.tower, NoImages):
            return self.tower
        return self.tower.layout if self.tower.tensor_names else NoImages("its files lack the vision tower's weights.")

    @cached_property
    def digest(self) -> str:
        adapter = sorted(self.adapter.glob("adapter_*")) if self.adapter else []
        of_files = joint_digest([*self.weights.weight_files, *adapter, *self.files])
        if self.encoder is None:
            return of_files
        # Prompts may follow from the model's name, which a copy of its files need not have.
        prompts = [self.encoder.query_prompt, self.encoder.document_prompt]
        return sha256(json.dumps([of_files, prompts]).encode()).hexdigest()

    @property
    def licences(self) -> list[str | None]:
        own = self.source.licence or self.known_licence
        return [own] if self.weights.name == self.source.name else [own, self.weights.licence]
