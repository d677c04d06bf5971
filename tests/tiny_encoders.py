"""Tiny real encoders in the folders that sentence-transformers writes, and the plain path for their vectors."""

import json
import string

import tiny
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from turnout.heads.segments import Segment

WINDOW = 48
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]  # Padding is 1, which MPNet takes for granted.
CHARACTERS = string.ascii_lowercase + string.digits
# A word that is not listed is spelled out, so that any two English texts differ in their tokens.
PIECES = list(
    dict.fromkeys(
        [
            *SPECIAL,
            *CHARACTERS,
            *string.punctuation,
            *(f"##{character}" for character in CHARACTERS),
            *(word.lower() for word in tiny.WORDS),
            "query",
            "passage",
        ]
    )
)
SHAPE = {
    "vocab_size": len(PIECES),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "pad_token_id": 1,
}
OWN_SETTINGS = {
    "convbert": {"embedding_size": 32},
    "distilbert": {"hidden_dim": 64},
    "electra": {"embedding_size": 16},
    "modernbert": {
        "num_hidden_layers": 3,
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], 0),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], 2),
    },
}


def tokenizer():
    backend = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = ["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **dict(zip(names, SPECIAL, strict=True)))


def model(kind="bert", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | OWN_SETTINGS.get(kind, {}) | overrides)
    built = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if "norm" in name.lower() or name.endswith("bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
            elif "position_embeddings" in name or "token_type" in name:
                parameter.mul_(0.3)  # As in a trained encoder, the words matter more than where they stand.
    return built


def save(folder, kind="bert", *, pooling="mean", prompts=None, window=WINDOW, **overrides):
    """`pooling` is "mean" or "cls", and `prompts` is by name, such as {"query": "query: "}."""
    built = model(kind, **overrides)
    built.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{name}"}
        for number, (name, path) in enumerate(paths.items())
    ]
    write(folder / "modules.json", modules)
    write(folder / "sentence_bert_config.json", {"max_seq_length": window, "do_lower_case": False})
    write(folder / "config_sentence_transformers.json", {"prompts": prompts or {}})
    modes = {"pooling_mode_mean_tokens": pooling == "mean", "pooling_mode_cls_token": pooling == "cls"}
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": built.config.hidden_size, **modes})
    return folder


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def stock(source, depth=None):
    loaded = transformers.AutoModel.from_pretrained(source, dtype=torch.float32).eval()
    if depth:
        del (loaded.layers if hasattr(loaded, "layers") else loaded.encoder.layer)[depth:]
    return loaded


def save_adapter(folder, base, seed, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    get_peft_model(stock(base), config).save_pretrained(folder)
    return folder


def plain_vectors(stock_model, segment):
    """One segment's reads, from one ordinary sequence."""
    hidden = stock_model(input_ids=torch.tensor([list(segment.tokens)])).last_hidden_state[0]
    return torch.stack([hidden[start:stop].mean(0) for start, stop in segment.reads])


def random_segments(rng, count):
    """Of any length up to the window, with many that are short or about as long as another."""
    segments = []
    for _ in range(count):
        length = rng.choice([1, WINDOW, WINDOW - 7, rng.randint(2, 12), rng.randint(1, WINDOW)])
        starts = [rng.randrange(length) for _ in range(rng.randint(1, 3))]
        reads = [(start, rng.choice([start + 1, rng.randint(start + 1, length)])) for start in starts]
        segments.append(Segment(rng.choices(range(len(SPECIAL), len(PIECES)), k=length), None, reads, two_way=True))
    return segments
