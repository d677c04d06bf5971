"""Writes a Qwen3.5-0.8B-like model with random weights and SmolLM2's tokenizer, for serving.py's servers to load."""

import argparse
import json
from pathlib import Path

import torch
from shapes import CONFIGS, build
from transformers import AutoTokenizer
from workloads import SMALL_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--decider", action="store_true", help="in decider's format, and not as a chat model")
    args = parser.parse_args()
    tokenizer, config = AutoTokenizer.from_pretrained(SMALL_MODEL), CONFIGS["0.8B"]()
    config.vocab_size = len(tokenizer)
    build(config, torch.device("cpu")).save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)
    if args.decider:
        (args.folder / "decider_config.json").write_text(json.dumps({"temperature": 1.3}))


if __name__ == "__main__":
    main()
