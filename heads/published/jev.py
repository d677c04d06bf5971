"""AutoTrust's JEV: a plain-text prompt, and a head with a slot for each of false, true, 0 to 5 and the letters."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source
from turnout.heads.bases.temperatures import Kind, ShippedTemperature, for_each_kind
from turnout.heads.errors import BadRequest, LoadError
from turnout.heads.formats.format import OutputRows, Readout
from turnout.heads.formats.image_layouts import Resolution
from turnout.heads.formats.rows import CODES, RowsFormat, row_scores
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.prompt_images import PromptImages
from turnout.heads.published.reading import adapter_in, checked, first_present, makers_vocabulary, read_tensors
from turnout.heads.published.settings import MakersSettings, Temperature, objections_to_two_way, read_settings
from turnout.heads.questions import Question, Request, as_text, option_text
from turnout.heads.segments import Passage, Segment, join, last

MAX_OPTIONS = 256
FIXED = {"noul": ["false", "true"], "score": list("012345")}
OWN_PROMPT_DESCRIPTIONS: dict[str, list[Any]] = {"noul": [None, None], "score": FIXED["score"]}
FIRST_SLOT: dict[Kind, int] = {"noul": 0, "score": 2, "choice": 8}
FIRST_LABELS = [*FIXED["noul"], *FIXED["score"], *CODES[:16]]  # Every head begins with these.
AFTER_STATE = "\n[question"  # The prompt is cut here, so that questions share the state.
JSON_HEAD = "adapter_vllm/decision_head.json"


class HeadSlots(MakersSettings):
    num_slots: Literal[24, 264]
    ranges: dict[Kind, tuple[int, int]]
    verbalizers: list[str] = FIRST_LABELS
    template_version: Literal["bare-v1", "bare-v1-wide256"] = "bare-v1"


class Prefix(MakersSettings):
    """Its `prefix_token`, which the Gemma variants put before the prompt, is not implemented."""


class Judge(MakersSettings):
    NO_BEARING = "base_model_path hidden_size kinds lm_head_included lora trained_stage source_checkpoint"

    slots: HeadSlots | None = None
    verbalizer_ids: list[int] | None = None
    weights_mode: Literal["merged", "unmerged"] | None = None
    adapter_subfolder: str | None = None
    readout: Prefix | None = None
    softcap: None = None


class DecisionHead(MakersSettings):
    slots: HeadSlots
    verbalizer_ids: list[int]
    bias: list[float]
    merged: bool = False


class JevTemperatures(MakersSettings):
    # A family is a part of its makers' training data, which a request has no way to name.
    NO_BEARING = "per_kind_family fit fit_rows diagnostic_calibration_split d1_excluded"

    version: Literal[1] = 1
    per_kind: dict[Kind, Temperature]


def claim(source: Source) -> str | None:
    if first_present(source, "calibration.json") and not first_present(source, "head.safetensors"):
        source.inner("adapter_vllm")  # From the Hub, this fetches the folder in which the head may be.
    return first_present(source, "judge_config.json", JSON_HEAD)


def read(source: Source) -> BaseCheckpoint:
    judge_file, calibration_file = source.path / "judge_config.json", source.path / "calibration.json"
    judge = read_settings(judge_file, Judge) if judge_file.exists() else Judge()
    calibration = read_settings(calibration_file, JevTemperatures)
    temperatures = for_each_kind(calibration.per_kind)
    objections = judge.objections(judge_file) + calibration.objections(calibration_file)
    is_merged = judge.weights_mode == "merged"
    # Both adapters hold the same LoRA, so just one is applied: the one that goes with the head.
    head: Judge | DecisionHead
    if (head_file := source.path / "head.safetensors").exists():
        head, subfolder = judge, judge.adapter_subfolder or "adapter"
    else:
        head_file = source.path / JSON_HEAD
        head, subfolder = read_settings(head_file, DecisionHead), "adapter_vllm"
        objections += head.objections(head_file)
        is_merged = is_merged or head.merged
    return BaseCheckpoint(
        source=source,
        weights=source,
        tokenizer=source.path,
        kind="JEV",
        format=partial(JevFormat, source.path, head, head_file, temperatures),
        adapter=None if is_merged else adapter_in(source, subfolder),
        files=(head_file, calibration_file),
        temperatures=tuple(temperatures.values()),
        objections=objections + objections_to_two_way(source.path / "config.json"),
        tower_source=source,
    )


class JevFormat(RowsFormat):
    max_images = 8

    def __init__(
        self,
        folder: Path,
        head: Judge | DecisionHead,
        head_file: Path,
        temperatures: dict[Kind, ShippedTemperature],
        rules: BaseRules,
        vocabulary: Vocabulary,
        output_rows: OutputRows,
    ) -> None:
        self.vocabulary = vocabulary = makers_vocabulary(folder, vocabulary, rules)
        self._joins_lists = rules >= 2
        self.take_images(vocabulary)
        vocabulary.check_cut(AFTER_STATE, "] x")
        encoded = ((code, vocabulary.text(code)) for code in CODES)
        usable = ((c, ids[0]) for c, ids in encoded if len(ids) == 1 and ids[0] in vocabulary.text(f"x\n{c}) y"))
        self._codes = dict(islice(usable, MAX_OPTIONS))
        self.max_options = len(self._codes)
        ids = [*(vocabulary.text(word)[0] for words in FIXED.values() for word in words), *self._codes.values()]
        # Past a 24-slot head's sixteen letters, its makers read the vocabulary matrix with no bias.
        weight, bias = output_rows(ids)[0], torch.zeros(len(ids))
        count = _check_slots(head, ids, head_file)
        if isinstance(head, DecisionHead):
            bias[:count] = checked(head_file, {"bias": torch.tensor(head.bias)}, {"bias": (count,)})["bias"]
        else:
            shapes = {"proj.weight": (count, weight.shape[1]), "proj.bias": (count,)}
            own = checked(head_file, read_tensors(head_file), shapes)
            weight[:count], bias[:count] = own["proj.weight"], own["proj.bias"]
        scales = {kind: temperatures[kind].under(rules) for kind in FIRST_SLOT}
        self._rows = {kind: (weight[n:] / scales[kind], bias[n:] / scales[kind]) for kind, n in FIRST_SLOT.items()}

    def render(self, request: Request) -> Iterator[Readout]:
        trunks: dict[str, Segment] = {}  # The kind comes before the state, so only questions of one kind share it.
        images = None
        if request.has_images:
            images = PromptImages(request, self.vocabulary, Resolution(), self.max_images)
            images.refuse_in_questions()
        for question in request.questions.values():
            if (kind := _kind(question)) not in trunks:
                trunks[kind] = Segment(self._trunk(f"[kind] {kind}\n[state] ", request.state, images))
            asked = as_text(question.instructions or "")
            lines = FIXED.get(kind) or map("{}) {}".format, self._codes, _option_texts(question))
            options = "\n".join(lines)
            asked = _as_question(asked) if question.type == "noul" else asked
            tokens = self.vocabulary.phrase(f"] {asked}\n[options]\n{options}\n[decision]:")
            yield Readout(question, [Segment(tokens, trunks[kind], [last(tokens)])])

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor:
        return row_scores(self._rows[_kind(readout.question)], vectors[0], readout.question.outcome_count)

    def _trunk(self, lead: str, state: Any, images: PromptImages | None) -> Sequence[int] | Passage:
        """An image stands where the state refers to it. Those that have no reference open the state."""
        if images is None:
            return self.vocabulary.text(lead + self._state_text(state, ()) + AFTER_STATE)
        text = self._state_text(images.with_stand_ins(state), images.stand_ins.values()) + AFTER_STATE
        if images.listed:
            return join(self.vocabulary.phrase(lead), *images.listed, images.in_place(text))
        return images.in_place(lead + text)

    def _state_text(self, state: Any, stand_ins: Collection[str]) -> str:
        """To its makers' server and to transformers, a list is the parts of one text, with nothing between them."""
        if isinstance(state, list) and self._joins_lists:
            return "".join(_part_text(part, stand_ins) for part in state)
        return as_text(state)


def _check_slots(head: Judge | DecisionHead, ids: list[int], path: Path) -> int:
    if head.slots is None:
        raise LoadError(f"The judge_config.json beside {path} has no `slots`.")
    count = head.slots.num_slots
    if head.slots.ranges != {"noul": (0, 2), "score": (2, 8), "choice": (8, count)}:
        raise LoadError(f"{path} has slots.ranges {head.slots.ranges}, which is not implemented.")
    if head.slots.verbalizers[: len(FIRST_LABELS)] != FIRST_LABELS:
        raise LoadError(f"The slots.verbalizers for {path} do not begin with false, true, 0 to 5 and A to P.")
    if len(ids) < count or head.verbalizer_ids not in (None, ids[:count]):
        raise LoadError(f"The verbalizer_ids of {path} are not this tokenizer's ids for its labels.")
    return count


def _part_text(part: Any, stand_ins: Collection[str]) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    if "image" in part or part.get("type") == "image_url":
        image = part.get("image", part.get("image_url"))
        image = image.get("url") if isinstance(image, dict) else image
        if isinstance(image, str) and image in stand_ins:
            return image
        raise BadRequest(
            'state: JEV takes an item of a list for an image if it has the key "image" or the type "image_url". Its '
            "value must be a reference to one of the request's `assets`. To send such a list as data, put it in an "
            'object, such as {"items": [...]}.'
        )
    return as_text(part["text"] if part.get("type") == "text" and "text" in part else part)


def _kind(question: Question) -> Kind:
    """The noul and score prompts have no place for criteria, so a question that has some is asked as a choice."""
    assert question.type != "box"  # It is not among the format's `question_types`.
    own = OWN_PROMPT_DESCRIPTIONS.get(question.type)
    return question.type if own and list(question.described_outcomes().values()) == own else "choice"


def _option_texts(question: Question) -> list[str]:
    return [option_text(outcome, description) for outcome, description in question.described_outcomes().items()]


def _as_question(statement: str) -> str:
    """The form that every statement had in training."""
    if not (text := statement.strip()) or text.endswith("?"):
        return statement
    text = text if text[1:2].isupper() else text[0].lower() + text[1:]
    return f"Is this scenario one where: {text.removesuffix('.')}?"
