"""Questions on images beside stock transformers, and an untrained model's accuracy on nlvr.

Both sides get the same pixels, tiles, tokens and number type, and start from the image's file. It takes a model of
SmolVLM's family.
"""

import argparse
import io
import json
import random
import statistics
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, Idefics3ImageProcessorPil
from workloads import text

from turnout.engine import Decider
from turnout.engine.models.weights import DTYPES
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.format import render
from turnout.heads.formats.image_layouts import DEFAULT_RESOLUTION, Size, TiledLayout
from turnout.heads.questions import Request, parse

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
QUESTIONS = {
    "error": {"type": "noul", "instructions": "Does the page show an error message?"},
    "login": {"type": "noul", "instructions": "Is the user asked to sign in?"},
    "loading": {"type": "noul", "instructions": "Is the page still loading?"},
    "page": {"type": "choice", "instructions": "What kind of page?", "criteria": {"form": None, "article": None}},
    "next": {"type": "choice", "instructions": "What next?", "criteria": {"click": None, "type": None, "wait": None}},
}


class Stock:
    """transformers' own model and processor, on the prompts that Turnout writes, as one right-padded batch."""

    def __init__(self, decider: Decider, size: Size) -> None:
        self.served = decider.default
        path, layout = self.served.checkpoint.base.weights.path, self.served.checkpoint.base.images
        assert isinstance(layout, TiledLayout)
        longest_edge = layout.tile_side * layout.tiles_along(size, DEFAULT_RESOLUTION)
        self.processor = Idefics3ImageProcessorPil.from_pretrained(path, size={"longest_edge": longest_edge})
        facts = decider.engine.facts
        self.model: Any = AutoModelForImageTextToText.from_pretrained(
            path, dtype=DTYPES[facts["dtype"]], device_map=facts["device"]
        )

    def prompts(self, request: Request) -> list[Tensor]:
        readouts, _ = render(self.served.format, request, self.served.max_tokens)
        return [torch.tensor(readout.segments[0].path()) for readout in readouts]

    def pixel_values(self, file: bytes) -> Tensor:
        return self.processor(Image.open(io.BytesIO(file)), return_tensors="pt").pixel_values.to(self.model.device)

    @torch.inference_mode()
    def answer(self, prompts: list[Tensor], file: bytes) -> Tensor:
        """The usual way: each prompt comes with the image."""
        pixel_values = self.pixel_values(file).expand(len(prompts), -1, -1, -1, -1).contiguous()
        return self._logits(prompts, input_ids=self._padded(prompts), pixel_values=pixel_values)

    @torch.inference_mode()
    def encode(self, file: bytes) -> Tensor:
        return self.model.model.get_image_features(self.pixel_values(file), return_dict=True).pooler_output[0]

    @torch.inference_mode()
    def answer_encoded(self, prompts: list[Tensor], encoded: Tensor) -> Tensor:
        """A careful user's way: the tower's vectors are put into each prompt by hand."""
        tokens = self._padded(prompts)
        embeddings = self.model.get_input_embeddings()(tokens)
        embeddings[tokens == self.model.config.image_token_id] = encoded.repeat(len(prompts), 1)
        return self._logits(prompts, inputs_embeds=embeddings)

    def _padded(self, prompts: list[Tensor]) -> Tensor:
        return pad_sequence(prompts, batch_first=True).to(self.model.device)

    def _logits(self, prompts: list[Tensor], **inputs: Tensor) -> Tensor:
        hidden = self.model.model(**inputs, use_cache=False).last_hidden_state
        return self.model.lm_head(hidden[range(len(prompts)), [len(prompt) - 1 for prompt in prompts]]).cpu()


def screenshot(rng: random.Random, size: Size) -> bytes:
    """A PNG file of lines of text. Each is new."""
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    for top in range(10, size.height, 40):
        ImageDraw.Draw(image).text((10, top), text(rng, size.width // 60), "black", font_size=20)
    image.save(file, "PNG")
    return file.getvalue()


def time_one_image(decider: Decider, stock: Stock, file: bytes, clock: Callable[[], float]) -> dict[str, float]:
    """Seconds for each way of answering. Stock transformers' do not include writing the prompts."""
    seconds = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        started = clock()
        result = work()
        seconds[name] = clock() - started
        return result

    five = parse(Request, {"state": "", "questions": QUESTIONS, "images": [file]})
    another = {"q": {"type": "noul", "instructions": "Is there a button that says Continue?"}}
    one = parse(Request, {"state": "", "questions": another, "images": [file]})
    five_prompts, one_prompt = stock.prompts(five), stock.prompts(one)

    timed("new", lambda: decider.submit(five).result())
    timed("cached", lambda: decider.submit(one).result())
    timed("new, stock", lambda: stock.answer(five_prompts, file))
    timed("cached, stock", lambda: stock.answer(one_prompt, file))
    encoded = timed("tower", lambda: stock.encode(file))
    timed("new, by hand", lambda: stock.answer_encoded(five_prompts, encoded))
    timed("cached, by hand", lambda: stock.answer_encoded(one_prompt, encoded))
    seconds["new, by hand"] += seconds["tower"]
    return seconds


def compare_speed(decider: Decider, size: Size, repeats: int, clock: Callable[[], float]) -> None:
    stock, rng = Stock(decider, size), random.Random(0)
    small = screenshot(rng, Size(64, 64))
    decider.submit(parse(Request, {"state": "", "questions": QUESTIONS, "images": [small]})).result()
    rounds = [time_one_image(decider, stock, screenshot(rng, size), clock) for _ in range(repeats)]
    for kind, title in (("new", "Five questions on a new image"), ("cached", "A new question on a cached image")):
        ours, usual, by_hand = (
            statistics.median(seconds[kind + way] for seconds in rounds) for way in ("", ", stock", ", by hand")
        )
        print(
            f"{title} of {size.width}x{size.height}: {ours:.3f} s. Stock transformers {usual:.2f} s "
            f"({usual / ours:.1f}x), or with the tower's output reused {by_hand:.2f} s ({by_hand / ours:.1f}x).",
            flush=True,
        )


def score_nlvr(decider: Decider, data: Path, count: int) -> None:
    with tarfile.open(data / "nlvr/nlvr.tar.gz") as archive:
        files = {member.name: archive.extractfile(member) for member in archive}
        contents = {name.removeprefix("./"): file.read() for name, file in files.items() if file}
    rows = [json.loads(line) for line in contents["dev.jsonl"].splitlines()]
    rows = random.Random(0).sample(rows, min(count, len(rows)))

    def request(row: dict[str, Any]) -> Request:
        question = {"type": "noul", "instructions": f"Is this true of the image? {row['sentence']}"}
        return parse(Request, {"state": "", "questions": {"true": question}, "images": [contents[row["image"]]]})

    probabilities = []
    for decision in decider.outcomes(map(request, rows)):
        if isinstance(decision, TurnoutError):
            raise decision
        probabilities.append(decision.answers["true"]["noul"])
    truths = np.array([row["label"] for row in rows])
    accuracy = np.mean((np.array(probabilities) >= 0.5) == truths)
    margin = 1.96 * (accuracy * (1 - accuracy) / len(rows)) ** 0.5
    print(
        f"nlvr, {len(rows)} drawings, untrained: accuracy {accuracy:.3f} +- {margin:.3f}, "
        f"AUROC {roc_auc_score(truths, probabilities):.3f}. Always answering true: {truths.mean():.3f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--repeats", type=int, default=3, help="images to time; 0 times none")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine")
    parser.add_argument("--data", type=Path, help="a folder that holds nlvr/nlvr.tar.gz")
    parser.add_argument("--drawings", type=int, default=989, help="a seeded sample of nlvr's")
    args = parser.parse_args()
    with Decider(args.model, dtype=args.dtype) as decider:
        print(decider.summary())
        if args.repeats:
            compare_speed(decider, Size(*args.size), args.repeats, CLOCKS[args.clock])
        if args.data:
            score_nlvr(decider, args.data, args.drawings)


if __name__ == "__main__":
    main()
