"""Reading an encoder's folder and cutting its texts, against the sentence-transformers package."""

import json
import random
import shutil
from functools import partial

import pytest
import tiny
import tiny_encoders
import torch
import torch.nn.functional as F
from hub import hub
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from turnout.engine import Decider
from turnout.engine.models import weights
from turnout.engine.models.room import token_limit
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import locate
from turnout.heads.errors import LoadError, TooManyTokens
from turnout.heads.formats.encoder_texts import EncoderSettings, EncoderTexts
from turnout.heads.formats.format import MAX_QUESTION_TOKENS
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.training.fitting.encoder import load_encoder_model

CPU = torch.device("cpu")
TEXTS = ["My card was charged twice.", "", "refund", "Where is order 4417?\n\tNaïve   café 我"]
PROMPTS = {"query": "query: ", "document": "the passage: "}
POOLING = "1_Pooling/config.json"
REAL = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "ibm-granite/granite-embedding-small-english-r2",
]


def base_of(folder):
    return BaseCheckpoint.stock(locate(folder))


def texts_of(base, max_tokens=1000):
    return EncoderTexts(Vocabulary(weights.load_tokenizer(base), max_tokens), base.encoder)


def changed(folder, copy, changes):
    """A copy of the folder. `changes` has, by file, the keys to set, or a list that replaces it, or None."""
    shutil.copytree(folder, copy)
    for name, change in changes.items():
        if change is None:
            (copy / name).unlink()
        else:
            old = json.loads((copy / name).read_text())
            tiny_encoders.write(copy / name, old | change if isinstance(change, dict) else change)
    return copy


def pooled(base, role):
    segments = [segment for text in TEXTS for segment in texts_of(base).segments(text, role)]
    return torch.cat(load_encoder_model(base, CPU, torch.float32).vectors(segments))


def library(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})


def assert_as_the_library(folder):
    base, theirs = base_of(folder), library(folder)
    for role, encode in (("query", theirs.encode_query), ("document", theirs.encode_document)):
        expected = encode(TEXTS, convert_to_tensor=True, normalize_embeddings=True)
        torch.testing.assert_close(F.normalize(pooled(base, role)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {POOLING: {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}},
        {POOLING: {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}},
        {"config_sentence_transformers.json": {"prompts": PROMPTS}},
        {"config_sentence_transformers.json": {"prompts": PROMPTS}, POOLING: {"include_prompt": False}},
        {"sentence_bert_config.json": {"do_lower_case": True}, "tokenizer.json": {"normalizer": None}},
        {"modules.json": None},
    ],
    ids=["mean", "cls", "last", "prompts", "prompts_not_pooled", "lower_case", "no_modules"],
)
def test_the_pooled_vector_is_the_librarys(encoder, changes, tmp_path):
    assert_as_the_library(changed(encoder, tmp_path / "copy", changes))


def test_a_folder_that_the_installed_library_writes_is_read(tmp_path):
    library(tiny_encoders.save(tmp_path / "old", "mpnet", pooling="cls", prompts=PROMPTS)).save(str(tmp_path / "new"))
    assert base_of(tmp_path / "new").encoder == base_of(tmp_path / "old").encoder
    assert_as_the_library(tmp_path / "new")


@pytest.mark.pretrained
@pytest.mark.parametrize("name", REAL)
def test_real_encoders_give_the_librarys_vectors(name):
    base = base_of(name)
    found = pooled(base, "query")
    prompt = "query: " if "e5" in name else ""
    expected = library(base.source.path).encode(TEXTS, prompt=prompt, convert_to_tensor=True, normalize_embeddings=True)
    torch.testing.assert_close(F.normalize(found), expected, atol=1e-5, rtol=0)


def test_windows_hold_every_token_once_and_are_of_about_equal_length(tmp_path):
    texts = texts_of(base_of(tiny_encoders.save(tmp_path, prompts=PROMPTS)))
    lead = [0, *texts.vocabulary.text("query: ")]
    room = tiny_encoders.WINDOW - len(lead) - 1
    for count in (0, 1, room, room + 1, 2 * room, 2 * room + 1, *random.Random(0).sample(range(900), 20)):
        text = tiny.words(count, count)
        segments = texts.segments(text, "query", tokens_too=True)
        own = [[segment.tokens[start] for start, _ in segment.reads[1:]] for segment in segments]
        assert [token for some in own for token in some] == texts.vocabulary.text(text)
        assert len(segments) == max(1, -(-count // room)) and max(map(len, own)) - min(map(len, own)) <= 1
        for segment, some in zip(segments, own, strict=True):
            assert list(segment.tokens) == [*lead, *some, 2] and segment.reads[0] == (0, len(segment.tokens))


def test_a_prompts_last_space_joins_the_first_word_where_the_tokenizer_joins_them():
    vocabulary = Vocabulary(tiny.tokenizer(), 100)
    texts = EncoderTexts(vocabulary, EncoderSettings(window=40, query_prompt="question: "))
    (segment,) = texts.segments("card refund", "query", tokens_too=True)
    assert list(segment.tokens) == vocabulary.text("question: card refund")
    assert [segment.tokens[start] for start, _ in segment.reads[1:]] == vocabulary.text(" card refund")
    assert len(texts.segments("", "document")) == 1


def test_a_special_tokens_name_stays_text(encoder):
    (segment,) = texts_of(base_of(encoder)).segments("[SEP] [PAD] [CLS]", "query")
    assert not {0, 1, 2} & set(segment.tokens[1:-1])


def test_the_limit_on_tokens_is_not_the_window(encoder):
    base = base_of(encoder)
    assert token_limit(base, tiny_encoders.WINDOW) == MAX_QUESTION_TOKENS
    assert token_limit(base, tiny_encoders.WINDOW, 100) == 100
    with pytest.raises(TooManyTokens, match="101 tokens long; the limit is 100"):
        texts_of(base, 100).segments(tiny.words(101), "query")


@pytest.mark.parametrize(("kind", "window"), [("bert", 64), ("roberta", 62)])
def test_the_window_never_passes_the_models_positions(encoder_of, kind, window, tmp_path):
    folder = changed(encoder_of(kind), tmp_path / "copy", {"sentence_bert_config.json": {"max_seq_length": 512}})
    assert base_of(folder).encoder.window == window


def modules(*names):
    return [{"type": name, "path": "1_Pooling" if number else ""} for number, name in enumerate(names)]


TRANSFORMER, POOLER, DENSE = (f"sentence_transformers.models.{name}" for name in ("Transformer", "Pooling", "Dense"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"modules.json": modules(TRANSFORMER, POOLER, DENSE)}, "Transformer, Pooling, Dense"),
        ({"modules.json": modules("custom.Transformer", POOLER)}, "custom.Transformer"),
        ({POOLING: None}, "lost its 1_Pooling"),
        ({POOLING: {"pooling_mode_max_tokens": True}}, "pools by max and mean"),
        ({POOLING: {"pooling_mode": "weightedmean"}}, "pools by weightedmean"),
        ({"sentence_bert_config.json": {"query_length": 32}}, "query_length is 32"),
        ({"config_sentence_transformers.json": {"truncate_dim": 8}}, "truncate_dim is 8"),
        ({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"config_sentence_transformers.json": {"prompts": {"query": "[MASK] "}}}, "control token"),
        ({"sentence_bert_config.json": {"max_seq_length": 2}}, "no room"),
    ],
)
def test_what_is_not_applied_is_refused(encoder, changes, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        texts_of(base_of(changed(encoder, tmp_path / "copy", changes)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"engine": "vllm"}, "vLLM"), ({"tensor_parallel": 2}, "one device"), ({"quantize": "fp8"}, "only to int8")],
)
def test_settings_that_an_encoder_cannot_follow_are_refused(encoder, settings, message):
    with pytest.raises(LoadError, match=f"is an encoder.*{message}"):
        Decider(encoder, **settings)


def test_only_tensors_that_no_vector_depends_on_may_be_missing_or_left_over(encoder, tmp_path):
    folder = changed(encoder, tmp_path / "copy", {})
    tensors = {f"bert.{name}": value for name, value in load_file(encoder / "model.safetensors").items()}
    with_a_head = {name: value for name, value in tensors.items() if "pooler" not in name} | {"cls.bias": torch.ones(3)}
    save_file(with_a_head, folder / "model.safetensors")
    torch.testing.assert_close(pooled(base_of(folder), "query"), pooled(base_of(encoder), "query"))
    relative = "bert.encoder.layer.0.attention.self.distance_embedding.weight"
    lacking = {name: value for name, value in tensors.items() if "position_embeddings" not in name}
    for faulty, message in ((tensors | {relative: torch.ones(3)}, "no place for"), (lacking, "lacks")):
        save_file(faulty, folder / "model.safetensors")
        with pytest.raises(LoadError, match=message):
            load_encoder_model(base_of(folder), CPU, torch.float32)


def test_the_digest_follows_the_pooling_and_the_prompts(encoder, dense, tmp_path):
    same = base_of(changed(encoder, tmp_path / "same", {}))
    other_pooling = base_of(changed(encoder, tmp_path / "cls", {POOLING: {"pooling_mode": "cls"}}))
    e5 = base_of(changed(encoder, tmp_path / "e5-small-v2", {}))
    assert (e5.encoder.query_prompt, e5.encoder.document_prompt) == ("query: ", "passage: ")
    assert same.digest == base_of(encoder).digest and len({same.digest, other_pooling.digest, e5.digest}) == 3
    assert base_of(dense).encoder is None


def test_the_hub_supplies_the_pooling_and_no_other_copy_of_the_weights(tmp_path, monkeypatch):
    folder = tiny_encoders.save(tmp_path / "hub/tiny", pooling="cls")
    for name in ("onnx/model.onnx", "onnx/config.json", "openvino/model.safetensors", "pytorch_model.bin"):
        tiny_encoders.write(folder / name, name)
    with hub(tmp_path / "hub", tmp_path / "cache") as (environment, fetched):
        download = partial(snapshot_download, endpoint=environment["HF_ENDPOINT"], cache_dir=tmp_path / "cache")
        monkeypatch.setattr("turnout.heads.bases.files.snapshot_download", download)
        base = base_of("test/tiny")
        assert base.encoder.pooling == "cls" and base.digest == base_of(folder).digest
    assert [name for name in fetched if "/" in name or not name.endswith(".json")] == [POOLING, "model.safetensors"]
