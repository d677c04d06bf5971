"""Tiny random checkpoints in each published decider's own file layout, on its own architecture."""

import json

import tiny
import torch
import transformers
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from turnout.heads.formats.rows import CODES

VOCAB, WIDTH = 1024, tiny.SHAPE["hidden_size"]
# Words, single digits, and punctuation with the line breaks after it, as Qwen's tokenizers split text.
PIECES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEMPLATE = tiny.TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TARGETS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "in_proj_qkv", "in_proj_z", "out_proj"]


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    specials = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 3,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    straddling = [".\n", ".\n\n", "}\n", "}\n\n", '"}\n\n', ":\n", "]\n", ">\n", " (", "\n\n", " \n", " Question"]
    frequent = ["false", "true", "Yes", "No", "Question", "State", *straddling, *CODES[:290]]
    backend.train_from_iterator([" ".join(tiny.WORDS), *frequent * 9], trainer)
    backend.add_tokens([AddedToken(text, special=False) for text in ("<think>", "</think>", "<|fim_suffix|>")])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )


def single(text):
    [id_] = tokenizer_once.encode(text, add_special_tokens=False)
    return id_


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def text_model(kind="hybrid", **sizes):
    return tiny.model(kind, vocab_size=VOCAB, **({"head_dim": 8} if kind == "qwen3" else sizes))


def multimodal(kind="hybrid", **sizes):
    """The text model under a wrapper with a vision tower, as Qwen3.5 is published."""
    text = text_model(kind, **sizes)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"), text_config=text.config.to_dict(), vision_config=vision
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer_once.save_pretrained(folder)
    return folder


def lora(model, folder, base="", **options):
    """Saves an adapter, and returns the model with it merged in."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "lora_alpha": 2, "target_modules": TARGETS, "init_lora_weights": False} | options)
    wrapped = get_peft_model(model, config)
    wrapped.active_peft_config.base_model_name_or_path = str(base)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return wrapped.merge_and_unload()


def randn(*shape, scale=0.3):
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


JEV_LABELS = ["false", "true", *"012345", *CODES[:256]]


def jev_head(count):
    ranges, names = {"noul": [0, 2], "score": [2, 8], "choice": [8, count]}, JEV_LABELS[:count]
    slots = {"num_slots": count, "ranges": ranges, "verbalizers": names, "template_version": "bare-v1"}
    return {"bias": randn(count).tolist(), "verbalizer_ids": [single(name) for name in names], "slots": slots}


def jev(folder, layout):
    """Returns the text model as it should be run, and the whole head."""
    count = 264 if layout == "merged" else 24
    head, ids = jev_head(count), [single(name) for name in JEV_LABELS]
    write(folder / "calibration.json", {"per_kind": {"noul": 1.3, "choice": 0.8}})
    if layout == "separate":
        model = text_model()
        save(model, folder)
        lora(text_model(), folder / "adapter_vllm", r=2)  # Its makers ship both, and only one may be applied.
        model = lora(model, folder / "adapter")
        save_file({"proj.weight": randn(24, WIDTH), "proj.bias": randn(24)}, folder / "head.safetensors")
    else:
        model = multimodal("hybrid_moe" if layout == "merged" else "hybrid")
        save(model, folder, max_shard_size="100KB")
        index = folder / "model.safetensors.index.json"
        index.write_text(index.read_text().replace('"model-0', '"model.safetensors-0'))
        for shard in folder.glob("model-0*"):
            shard.rename(folder / shard.name.replace("model-", "model.safetensors-"))
        if layout == "vllm":
            patterns = {"rank_pattern": {"lm_head": 8}, "alpha_pattern": {"lm_head": 8}}
            model = lora(model, folder / "adapter_vllm", target_modules=[*TARGETS, "lm_head"], **patterns)
    write(folder / "adapter_vllm/decision_head.json", head)
    if layout != "vllm":
        write(
            folder / "judge_config.json", {"slots": head["slots"]} | ({"weights_mode": "merged"} if count > 24 else {})
        )
    weight, bias = model.lm_head.weight.detach()[ids], torch.cat([randn(count), torch.zeros(264 - count)])
    if layout == "separate":
        weight[:24] = randn(24, WIDTH)
    return model, weight, bias


def jeva(folder, layout, **settings):
    """Returns the decoder as it should be run."""
    whole = multimodal()
    save(whole, folder / ("backbone_full" if layout == "full" else "backbone"))
    tokenizer_once.save_pretrained(folder / "tokenizer")
    if layout != "full":
        lora(whole.model if layout == "wrapper" else whole.model.language_model, folder / "backbone_adapter")
    model = {"backbone": "backbone", "projection_dim": 16, "decision_num_heads": 4, "tau_set_init": 0.15} | settings
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": model, "data": {"max_option_length": 300}}))
    shapes = {f"{name}_proj.weight": (16, 16) for name in "qkvo"} | {"ffn_norm.weight": (16,), "gamma": ()}
    shapes |= {"ffn.gate_proj.weight": (64, 16), "ffn.up_proj.weight": (64, 16), "ffn.down_proj.weight": (16, 64)}
    shapes = {
        f"blocks.{n}.{name}": shape
        for n in range(settings.get("decision_depth", 1))
        for name, shape in (shapes | {"tau_set.raw": ()}).items()
    } | {"tau_dec.raw": (), "tau_cov.raw": (), "coverage_bias": ()}
    shapes |= {"final_norm.weight": (16,)} if settings.get("decision_final_norm") else {}
    head = {name: {"weight": 0.3 * torch.randn(16, WIDTH)} for name in ("context_proj", "option_proj")}
    core = {name: 0.4 * torch.randn(shape) for name, shape in shapes.items()}
    torch.save(head | {"decision_arch": "matrix_stack", "core": core}, folder / "head.pt")
    return whole


def agent_decision(folder):
    base = save(text_model("qwen3"), folder.with_name("qwen3"))
    targets = [name for name in TARGETS if "in_" not in name]
    model = lora(text_model("qwen3"), folder, base, target_modules=targets)
    tokenizer_once.save_pretrained(folder)
    write(folder / "calibration.json", {"global": 1.5, "buckets": {"noul:2": 0.7, "3-5": 2.0, "choice:17-52": 0.9}})
    write(folder / "thresholds.json", {})
    return model


def decider(folder, kind="hybrid", **settings):
    write(save(text_model(kind), folder) / "decider_config.json", {"version": "v0", "temperature": 1.3} | settings)
    return folder


def strands(folder):
    base = save(multimodal(), folder.with_name("qwen3.5"))
    lora(text_model().model, folder / "lora", base, task_type="FEATURE_EXTRACTION")
    tokenizer_once.save_pretrained(folder)
    head = {"norm.weight": 1 + randn(WIDTH), "norm.bias": randn(WIDTH), "q.bias": randn(8), "k.bias": -randn(8)}
    save_file(
        head | {"q.weight": randn(8, WIDTH), "k.weight": randn(WIDTH, 8).T.contiguous()}, folder / "head.safetensors"
    )
    settings = {"base_model": str(base), "head_type": "pointer", "pointer_dim": 8, "torch_dtype": "float32"}
    settings |= {"temperature": 1.2, "temperature_by_kind": {"noul": 0.6}, "max_length": 8000}
    write(folder / "strands_decider_config.json", settings)
    return folder


def readout(folder, **settings):
    """Returns the model. Its files hold the bare multimodal model, with no lm_head."""
    whole = multimodal()
    save(whole.model, folder)
    tensors = load_file(folder / "model.safetensors")
    save_file({k.removeprefix("model."): v for k, v in tensors.items()}, folder / "model.safetensors")
    save_file({"weight": randn(255, WIDTH)}, folder / "readout.safetensors")
    codes = {"codes": CODES[:255], "token_ids": [single(code) for code in CODES[:255]]}
    usual = {"format_version": 1, "temperature": 1.7, "attention_mode": "noncausal_full_attention", "pooling": "last"}
    write(folder / "decision_config.json", codes | usual | settings)
    if settings.get("format_version") == 2:
        joint = {"version": 3, "template": "joint-question-inline-readout-v1", "marker": "<|fim_suffix|>"}
        write(folder / "joint_config.json", joint | {"readout_offset": 0, "max_questions": None})
    return whole


D3 = {"format_id": "d3-code-readout-v1", "prompt": "d3"}
tokenizer_once = tokenizer()
