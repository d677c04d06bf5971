"""Settling how a chat model with nothing trained is read: by which numbers, and with which list encoder."""

from dataclasses import dataclass, replace

from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import content_digest, locate
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import LoadError
from turnout.heads.formats.wording import ListEncoderName, ListWeights, Untrained

LIST_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class MeasuredModel:
    """What `benchmarks/temperatures.py` fitted for one chat model, beside `LIST_ENCODER`."""

    name: str
    config_digest: str  # The SHA-256 of its config.json, by which a copy in a folder is known too.
    untrained: Untrained


MEASURED = [
    MeasuredModel(
        "ibm-granite/granite-3.3-2b-instruct",
        "9202d328d8368958aab7dad89a8e6aa35c250b3a2eedd2d8850ee0bcceca65f6",
        Untrained(
            temperatures={"noul": 6.5, "choice": 2.8, "score": 9.8},
            weights_alone=ListWeights(reply=0.38, prior=0.191),
            weights_with_encoder=ListWeights(reply=0.172, prior=0.124, similarity=11.4),
        ),
    ),
]
# Any other model keeps its own probabilities. The share of the prior that is taken off is granite's. The weights with
# an encoder are a guess, between those that granite and SmolLM3 need.
UNMEASURED = Untrained(
    temperatures={"noul": 1.0, "choice": 1.0, "score": 1.0},
    weights_alone=ListWeights(reply=1.0, prior=0.5),
    weights_with_encoder=ListWeights(reply=0.22, prior=0.15, similarity=11.0),
)


def as_untrained(checkpoint: Checkpoint, list_encoder: str) -> Checkpoint:
    """The checkpoint as it is served. `list_encoder` is the setting of that name.

    One that has trained weights or a published format is left alone, and so is a folder from before version 4.
    """
    wording, base = checkpoint.wording, checkpoint.base
    if wording is None or checkpoint.files:
        return checkpoint
    if checkpoint.manifest:
        if wording.untrained is None:
            return checkpoint
        untrained, stored = wording.untrained, wording.untrained.encoder
        own_encoder, own_revision = (stored.name, stored.revision) if stored else (None, None)
    else:
        config_digest = content_digest(base.weights.path / "config.json")
        measured = next((model for model in MEASURED if model.config_digest == config_digest), None)
        untrained = measured.untrained if measured else UNMEASURED
        own_encoder, own_revision = LIST_ENCODER if measured else None, None

    encoder = None
    if list_encoder not in ("auto", "none"):
        encoder = _find_encoder(list_encoder, None)
    elif list_encoder == "auto" and own_encoder:
        encoder = _find_encoder(own_encoder, own_revision)
    name = encoder and ListEncoderName(
        name=encoder.source.name, revision=encoder.source.revision, digest=encoder.digest
    )
    return replace(checkpoint, untrained=untrained.model_copy(update={"encoder": name}), list_encoder=encoder)


def _find_encoder(name: str, revision: str | None) -> BaseCheckpoint:
    try:
        encoder = BaseCheckpoint.stock(locate(name, revision))
        if not encoder.encoder or encoder.kind or not encoder.weights.weight_files:
            raise LoadError("It is not an encoder with safetensors weights.")
    except LoadError as error:
        raise LoadError(
            f"Cannot load {name}, which helps an untrained model with long lists of options. Pass --list-encoder "
            f"with a folder that holds it, or --list-encoder none to answer such lists less well. {error}"
        ) from None
    return encoder
