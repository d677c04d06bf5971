"""Recognising an encoder, and reading how it turns a text into a vector.

A sentence-transformers folder says so in files of its own. Each module and key in them is applied, or is known to
change no vector, or stops the load. Any other encoder gets what that library would give it: the mean, and no prompts.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from turnout.heads.bases.files import Source
from turnout.heads.errors import LoadError
from turnout.heads.formats.encoder_texts import EncoderSettings, Pooling

M = TypeVar("M", bound=BaseModel)
Empty = Annotated[dict[str, Any], Field(max_length=0)]

MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
PROMPTS_FILE = "config_sentence_transformers.json"
# Normalising is left to the head, so a folder may end with that module or not.
MODULE_LISTS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")  # The first that a folder has is used.
# These were trained with prompts that only their model cards state.
E5_NAME = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?", re.IGNORECASE)
E5_PROMPTS = ("query: ", "passage: ")
# These count positions from after the padding token's id, so their first few are never used.
POSITIONS_AFTER_PADDING = frozenset(
    "camembert data2vec-text esm ibert longformer luke mpnet roberta roberta-prelayernorm xlm-roberta "
    "xlm-roberta-xl xmod".split()
)
OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class ModelConfig(BaseModel):
    """The keys of config.json that tell an encoder from other models, and give its positions."""

    model_type: str = ""
    is_decoder: bool | None = None
    is_encoder_decoder: bool | None = None
    max_position_embeddings: Any = None
    pad_token_id: Any = None

    @property
    def is_encoder(self) -> bool:
        is_masked_model = self.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return is_masked_model and not self.is_decoder and not self.is_encoder_decoder


class TokenizerConfig(BaseModel):
    model_max_length: float | None = None  # With no limit, it is written as 1e30.


class Module(BaseModel):
    type: str
    path: str


class Modules(RootModel[list[Module]]):
    pass


class KnownKeysOnly(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TransformerFile(KnownKeysOnly):
    max_seq_length: int | None = Field(default=None, ge=1)
    do_lower_case: bool = False
    # The rest may only say what Turnout does anyway.
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    modality_config: dict[
        Literal["text"], dict[Literal["method", "method_output_name"], Literal["forward", "last_hidden_state"]]
    ] = {}
    processing_kwargs: Empty = {}
    unpad_inputs: bool | None = None


class PoolingFile(KnownKeysOnly):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    embedding_dimension: int | None = None
    # As earlier releases of sentence-transformers wrote it.
    word_embedding_dimension: int | None = None
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        return [mode for key, mode in OLD_POOLING_KEYS.items() if getattr(self, key)] or ["mean"]


class PromptsFile(KnownKeysOnly):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    truncate_dim: None = None
    # These two change no vector.
    similarity_fn_name: str | None = None
    written_by: Any = Field(default=None, alias="__version__")

    def prompt(self, names: tuple[str, ...]) -> str:
        """The first of `names` that has a prompt, or else the default one."""
        stated = (self.prompts.get(name) for name in (*names, self.default_prompt_name or ""))
        return next((prompt for prompt in stated if prompt), "")


def read_encoder(source: Source) -> tuple[EncoderSettings, tuple[Path, ...]] | None:
    """Its settings and the sentence-transformers files that they come from, or None if it is not an encoder."""
    config = _read(source.path / "config.json", ModelConfig)
    if not config.is_encoder:
        return None
    files: list[Path] = []
    transformer, pooling, prompts = TransformerFile(), PoolingFile(), PromptsFile()
    if (source.path / MODULES_FILE).exists():
        pooling_path = _pooling_path(source)
        transformer = _read(source.path / TRANSFORMER_FILE, TransformerFile)
        pooling = _read(pooling_path, PoolingFile)
        prompts = _read(source.path / PROMPTS_FILE, PromptsFile)
        files = [source.path / MODULES_FILE, source.path / TRANSFORMER_FILE, pooling_path, source.path / PROMPTS_FILE]

    query_prompt, document_prompt = prompts.prompt(("query",)), prompts.prompt(DOCUMENT_PROMPT_NAMES)
    if not query_prompt and not document_prompt and E5_NAME.fullmatch(Path(source.name).name):
        query_prompt, document_prompt = E5_PROMPTS
    settings = EncoderSettings(
        pooling=_pooling(source, pooling),
        query_prompt=query_prompt,
        document_prompt=document_prompt,
        window=_window(source, config, transformer),
        pools_prompt=pooling.include_prompt,
        lower_case=transformer.do_lower_case,
    )
    return settings, tuple(path for path in files if path.exists())


def first_position(config: Any) -> int:
    """The position of a sequence's first token, in a model with this config."""
    if config.model_type not in POSITIONS_AFTER_PADDING:
        return 0
    return 2 if config.pad_token_id is None else config.pad_token_id + 1


def _pooling_path(source: Source) -> Path:
    """Checks the folder's modules, and downloads the pooling module's settings if need be."""
    modules = _read(source.path / MODULES_FILE, Modules).root
    # The library has moved its classes between packages, and kept their names.
    names = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module.type) for module in modules]
    if names not in MODULE_LISTS or modules[0].path:
        raise LoadError(
            f"{source.name} is made of the modules {', '.join(names)[:300]}. Turnout implements a Transformer in the "
            "top folder, then Pooling, then Normalize or nothing. Choose another encoder."
        )
    path = source.inner(modules[1].path).path / "config.json"
    if not path.exists():
        raise LoadError(f"{source.name} has lost its {modules[1].path}/config.json, which says how it pools.")
    return path


def _pooling(source: Source, stated: PoolingFile) -> Pooling:
    for pooling in get_args(Pooling):
        if stated.modes == [pooling]:
            return pooling
    raise LoadError(
        f"{source.name} pools by {' and '.join(stated.modes)[:300]}. "
        f"Turnout implements one of {', '.join(get_args(Pooling))}. Choose another encoder."
    )


def _window(source: Source, config: ModelConfig, transformer: TransformerFile) -> int:
    """What its makers use, and never more than the model has positions for."""
    limits = [
        transformer.max_seq_length or _read(source.path / "tokenizer_config.json", TokenizerConfig).model_max_length
    ]
    if config.max_position_embeddings:
        limits.append(config.max_position_embeddings - first_position(config))
    if not any(limits):
        raise LoadError(f"{source.name} does not say how many tokens it reads. Set model_max_length in its tokenizer.")
    return int(min(limit for limit in limits if limit))


def _read(path: Path, schema: type[M]) -> M:
    """A file that does not exist has the schema's defaults."""
    try:
        return schema.model_validate_json(path.read_bytes() if path.exists() else "{}")
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            raise LoadError(f"Cannot read {path}: {problem['msg']}") from None
        key = ".".join(map(str, problem["loc"]))
        raise LoadError(
            f"{path} has a setting that Turnout does not implement, and that could change the model's vectors: "
            f"{key[:80]} is {str(problem['input'])[:80]}."
        ) from None
