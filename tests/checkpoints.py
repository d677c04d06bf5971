"""Tiny random checkpoints in each published decider's own file layout, on its own architecture."""

import json
from functools import cache

import tiny
import tiny_vision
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
# It does what Qwen3.5's does with parts, images, white space, a final reply, and roles that it does not expect.
STRICT_TEMPLATE = """
{%- for m in messages %}
  {%- if m.role not in ("system", "user", "assistant") or (m.role == "system" and not loop.first) %}
    {{- raise_exception("unexpected role") }}
  {%- endif %}
  {%- set content %}
    {%- if m.content is string %}{{ m.content }}{% endif %}
    {%- for part in m.content if m.content is not string %}
      {%- if part.type == "text" %}{{ part.text }}{% else %}
        {{- "Picture " ~ loop.index ~ ": " if add_vision_id }}<|vision_start|><|image_pad|><|vision_end|>
      {%- endif %}
    {%- endfor %}
  {%- endset %}
  {%- set thought = "<think>\\n\\n</think>\\n\\n" if m.role == "assistant" and loop.last else "" %}
  {{- "<|im_start|>" ~ m.role ~ "\\n" ~ thought ~ content | trim ~ "<|im_end|>\\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n" if add_generation_prompt }}"""
KEV_TOKENS = ["<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>"]
TARGETS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "in_proj_qkv", "in_proj_z", "out_proj"]


@cache
def tokenizer(before_code="", template=TEMPLATE, marker=None):
    """Each of the first codes is one token, with `before_code` in front. `marker` is one more control token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    specials = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 12,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    straddling = [".\n", ".\n\n", "}\n", "}\n\n", '"}\n\n', ":\n", "]\n", ">\n", " (", "\n\n", " \n", " Question"]
    codes = [before_code + code for code in CODES[:290]]
    frequent = ["false", "true", "Yes", "No", "Question", "State", *straddling, *codes]
    backend.train_from_iterator([" ".join(tiny.WORDS), *frequent * 9], trainer)
    added = ["<think>", "</think>", *KEV_TOKENS, *tiny_vision.QWEN_TOKENS, *filter(None, [marker])]
    backend.add_tokens([AddedToken(text, special=False) for text in added])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token="<|im_end|>", pad_token="<|endoftext|>"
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
    """A text model under a vision tower, as Qwen3.5 is published. To read images it needs a processor's file too."""
    usual_rope = {"rope_parameters": None} if "head_dim" in sizes else {}  # The tiny one suits only the tiny head.
    return tiny_vision.qwen(kind, tokenizer_once, vocab_size=VOCAB, **usual_rope, **sizes).eval()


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
    core = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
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


def decider_with_vision(folder, **settings):
    """Returns the whole model. Its files have the text model at the top, and the tower apart."""
    whole = multimodal()
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    write(save(text, folder) / "decider_config.json", {"temperature": 1.3, "images": True} | settings)
    whole.config.save_pretrained(folder / "vision")
    tiny_vision.save_processor(folder / "vision")
    tower = {name: tensor for name, tensor in whole.state_dict().items() if name.startswith("model.visual.")}
    save_file(tower, folder / "vision/visual.safetensors")
    return whole


def intern_tokenizer():
    return tokenizer(template=STRICT_TEMPLATE, marker="<decision>")


def intern_decision(folder):
    """Returns the model. Its shards are named by what they hold."""
    whole = multimodal()
    whole.config.save_pretrained(folder)
    intern_tokenizer().save_pretrained(folder)
    tensors, shard_of = whole.state_dict(), {}
    for name in tensors:
        part = "projector" if ".merger." in name else "vision" if ".visual." in name else "language"
        shard_of[name] = f"model-{part}-0001-save_rank0.safetensors"
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    write(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shard_of})
    (folder / "inference.py").write_text("raise SystemExit\nDEFAULT_TEMPERATURE = 1.99\n")
    return whole


def jevk5(folder):
    """Returns the model."""
    model = text_model()
    write(save(model, folder) / "jevk5_config.json", {"temperature": 1.22, "knockout_temperature": 0.93})
    return model


def kev(folder, weights="lora", **settings):
    base = save(multimodal(), folder.with_name("qwen3.5"))
    if weights == "lora":
        targets = [*TARGETS, "in_proj_a", "in_proj_b"]
        lora(text_model().model, folder, base, task_type="FEATURE_EXTRACTION", target_modules=targets)
    else:
        text_model().model.save_pretrained(folder)
    head = {"q.weight": randn(8, WIDTH), "q.bias": randn(8), "k.weight": randn(WIDTH, 8).T, "k.bias": -randn(8)}
    usual = {"base": str(base), "base_revision": None, "weights": weights, "head_dim": 8, "temperature": 2.4}
    torch.save(usual | {"head": head, "holdout": [], "args": {"folds": {0: 1}}} | settings, folder / "head.pt")
    return folder


def knowline_tokenizer():
    return tokenizer(before_code=" ", template=STRICT_TEMPLATE)


def knowline(folder, reads_twice=True):
    """Returns the model."""
    model = multimodal()
    model.save_pretrained(folder)
    knowline_tokenizer().save_pretrained(folder)
    write(folder / "temperatures.json", {"score": 0.7})
    launcher = "# With --no-read-twice, it reads once.\npython knowline_server.py --twice-max-tokens 3000\n"
    (folder / "serve_knowline.sh").write_text(launcher)
    for name in ["knowline_server.py", "knowline_layout.py"][: 1 + reads_twice]:
        (folder / name).write_text("raise SystemExit")
    return model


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
D3_TURBO = D3 | {
    "attention_mode": "prefix_bidir",
    "systemone": {
        "question_types": ["box", "track"],
        "image_placements": ["state", "instructions", "criteria"],
        "box_calibration": [[0.0, 0.02], [0.1, 0.3], [0.6, 0.7], [1.0, 0.95]],
    },
}
D3_ULTRA = D3_TURBO | {
    "prompt_layout": "header-v1",
    "temperature_by_questions": {"max_questions": [1, 4], "temperature": [2.5, 0.9, 1.3]},
}
tokenizer_once = tokenizer()
