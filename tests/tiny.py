"""Tiny real models and a tokenizer, built from nothing, and the plain path that every fast one is held to."""

import random

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from turnout.engine.tree.internals.of_transformers import without_kernel
from turnout.heads.formats.rows import CODES
from turnout.heads.segments import Segment

VOCAB = 720
WORDS = (
    "the order card refund payment late parcel broken please help account charged twice question text answer "
    "Yes No yes no which team billing shipping sales urgent tool call error option none of these"
).split()
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 65536,
    "initializer_range": 0.15,  # Large enough that every token sways the answer.
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
GRANITE = {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
KINDS = {
    "dense": ("llama", {}),
    "moe": ("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2, **GRANITE}),
    "hybrid": ("qwen3_5_text", HYBRID),
    "hybrid_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS),
    "sliding": ("mistral", {"sliding_window": 20}),
    "part_sliding": (
        "gemma3_text",
        {"sliding_window": 20, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "biased": ("qwen2", {}),
}


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 1,
        special_tokens=["<|im_start|>", "<|im_end|>", "[MASK]"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), *["Yes", "No"] * 9, *CODES[:280] * 9], trainer)
    backend.add_tokens([AddedToken("<think>", special=False)])
    backend.enable_truncation(16)  # As some published tokenizer files do. It must never take effect.
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


def model(kind, **overrides):
    model_type, extra = KINDS.get(kind, (kind, {}))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | extra | overrides)
    built = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if name.endswith("A_log"):  # A slow decay, so that a wrong recurrent state is not simply forgotten.
                parameter.uniform_(-6, -3)
            elif "norm" in name or name.endswith("bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return built


def save(folder, kind, **overrides):
    model(kind, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_adapter(folder, base, seed, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    get_peft_model(stock(base), config).save_pretrained(folder)
    return folder


def stock(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def plain_hidden(stock_model, ids, two_way_spans=()):
    """One ordinary sequence. Within each of the spans, attention runs both ways."""
    ids = torch.tensor([list(ids)], device=stock_model.device)
    masks = two_way_masks(ids.shape[1], two_way_spans, ids.device) if two_way_spans else None
    with without_kernel(stock_model):
        return stock_model.get_decoder()(ids, attention_mask=masks, use_cache=False).last_hidden_state[0]


def two_way_masks(tokens, spans, device):
    seen = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril()
    for start, stop in spans:
        seen[start:stop, start:stop] = True
    return {"full_attention": seen[None, None], "linear_attention": None}


def two_way_spans(segment):
    spans, part = [], segment
    while part:
        if part.two_way:
            spans.append((part.start, part.end))
        part = part.parent
    return spans


def plain_vectors(stock_model, segment):
    """One segment's reads."""
    hidden = plain_hidden(stock_model, segment.path(), two_way_spans(segment))[segment.start :]
    return torch.stack([hidden[start:stop].mean(0) for start, stop in segment.reads])


def random_forest(rng, reads, longest=90, two_way=False):
    """Segments to read, on trees of up to three levels that often share a trunk or just its opening."""
    openings = [random.Random(seed).choices(range(VOCAB), k=longest) for seed in range(2)]

    def tokens():
        length = rng.choice([1, 2, 3, 32, 33, rng.randint(1, longest)])
        shared = rng.choice([0, length, rng.randint(0, length)])
        return rng.choice(openings)[:shared] + rng.choices(range(VOCAB), k=length - shared)

    parents, segments = [(None, 0)], []
    while len(segments) < reads:
        (parent, level), ids = rng.choice(parents), tokens()
        starts = [rng.randrange(len(ids)) for _ in range(rng.choice([0, 1, 1, 2]))]
        segment = Segment(ids, parent, [(start, rng.randint(start + 1, len(ids))) for start in starts], two_way)
        if level < 2:
            parents.append((segment, level + 1))
        if starts:
            segments.append(segment)
    return segments
