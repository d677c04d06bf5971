"""AutoTrust's JEV: a plain-text prompt, and a head with a slot for each of false, true, 0 to 5 and the letters."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from turnout.heads.base import Base
from turnout.heads.errors import LoadError
from turnout.heads.files import Source
from turnout.heads.format import OutputRows, Readout
from turnout.heads.published.reading import Kind, Temperature, adapter_in, checked, read_settings, read_tensors
from turnout.heads.questions import Choice, Noul, Question, Request, as_text, option_text
from turnout.heads.rows import CODES, RowsFormat, option_count, row_scores
from turnout.heads.segments import Segment, last
from turnout.heads.vocabulary import Vocabulary

MAX_OPTIONS = 256
FIXED = {"noul": ["false", "true"], "score": list("012345")}
FIRST_SLOT: dict[Kind, int] = {"noul": 0, "score": 2, "choice": 8}


class Slots(BaseModel):
    num_slots: Literal[24, 264]
    ranges: dict[Kind, tuple[int, int]]
    template_version: Literal["bare-v1", "bare-v1-wide256"] = "bare-v1"


class Judge(BaseModel):
    slots: Slots | None = None
    verbalizer_ids: list[int] | None = None
    weights_mode: str | None = None
    adapter_subfolder: str | None = None
    softcap: None = None


class DecisionHead(BaseModel):
    slots: Slots
    verbalizer_ids: list[int]
    bias: list[float]


class Temperatures(BaseModel):
    per_kind: dict[Kind, Temperature]


def recognise(source: Source) -> Base | None:
    judge_file, head_file = source.path / "judge_config.json", source.path / "head.safetensors"
    temperatures, vllm_head = source.path / "calibration.json", "adapter_vllm/decision_head.json"
    if temperatures.exists() and not head_file.exists():
        source.inner("adapter_vllm")  # From the Hub, this fetches the folder in which the head may be.
    if not judge_file.exists() and not (source.path / vllm_head).exists():
        return None
    judge = read_settings(judge_file, Judge) if judge_file.exists() else Judge()
    if not head_file.exists():
        head_file = source.path / vllm_head
    # Both adapters hold the same LoRA, so just one is applied: the one that goes with the head.
    subfolder = "adapter_vllm" if head_file.suffix == ".json" else judge.adapter_subfolder or "adapter"
    return Base(
        source=source,
        weights=source,
        tokenizer=source.path,
        kind="JEV",
        format=partial(JevFormat, judge, head_file, read_settings(temperatures, Temperatures).per_kind),
        adapter=None if judge.weights_mode == "merged" else adapter_in(source, subfolder),
        files=(head_file, temperatures),
    )


class JevFormat(RowsFormat):
    def __init__(
        self,
        judge: Judge,
        head_file: Path,
        temperatures: dict[Kind, float],
        vocabulary: Vocabulary,
        output_rows: OutputRows,
    ) -> None:
        self.vocabulary = vocabulary
        vocabulary.check_cut("\n[question", "] x")
        encoded = ((code, vocabulary.text(code)) for code in CODES)
        usable = ((c, ids[0]) for c, ids in encoded if len(ids) == 1 and ids[0] in vocabulary.text(f"x\n{c}) y"))
        self._codes = dict(islice(usable, MAX_OPTIONS))
        self.max_options = len(self._codes)
        ids = [*(vocabulary.text(word)[0] for words in FIXED.values() for word in words), *self._codes.values()]
        # Past a 24-slot head's sixteen letters, its makers read the vocabulary matrix with no bias.
        weight, bias = output_rows(ids)[0], torch.zeros(len(ids))
        head = read_settings(head_file, DecisionHead) if head_file.suffix == ".json" else judge
        count = _check_slots(head, ids, head_file)
        if isinstance(head, DecisionHead):
            bias[:count] = checked(head_file, {"bias": torch.tensor(head.bias)}, {"bias": (count,)})["bias"]
        else:
            shapes = {"proj.weight": (count, weight.shape[1]), "proj.bias": (count,)}
            own = checked(head_file, read_tensors(head_file), shapes)
            weight[:count], bias[:count] = own["proj.weight"], own["proj.bias"]
        scales = {kind: temperatures.get(kind, 1.0) for kind in FIRST_SLOT}
        self._rows = {kind: (weight[n:] / scales[kind], bias[n:] / scales[kind]) for kind, n in FIRST_SLOT.items()}

    def render(self, request: Request) -> Iterator[Readout]:
        trunks: dict[str, Segment] = {}  # The kind comes before the state, so only questions of one kind share it.
        for question in request.questions.values():
            if (kind := _kind(question)) not in trunks:
                trunks[kind] = Segment(
                    self.vocabulary.text(f"[kind] {kind}\n[state] {as_text(request.state)}\n[question")
                )
            asked = as_text(question.instructions or "")
            lines = FIXED.get(kind) or map("{}) {}".format, self._codes, _option_texts(question))
            options = "\n".join(lines)
            asked = _as_question(asked) if isinstance(question, Noul) else asked
            tokens = self.vocabulary.phrase(f"] {asked}\n[options]\n{options}\n[decision]:")
            yield Readout(question, [Segment(tokens, trunks[kind], [last(tokens)])])

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor:
        return row_scores(self._rows[_kind(readout.question)], vectors[0], option_count(readout.question))


def _check_slots(head: Judge | DecisionHead, ids: list[int], path: Path) -> int:
    if head.slots is None:
        raise LoadError(f"The judge_config.json beside {path} has no `slots`.")
    count = head.slots.num_slots
    if head.slots.ranges != {"noul": (0, 2), "score": (2, 8), "choice": (8, count)}:
        raise LoadError(f"{path} has slots.ranges {head.slots.ranges}, which is not implemented.")
    if len(ids) < count or head.verbalizer_ids not in (None, ids[:count]):
        raise LoadError(f"The verbalizer_ids of {path} are not this tokenizer's ids for its labels.")
    return count


def _kind(question: Question) -> Kind:
    """The noul and score prompts have no place for criteria, so a question that has some is asked as a choice."""
    if isinstance(question, Noul):
        return "choice" if question.sides else "noul"
    return "score" if question.criteria == FIXED["score"] else "choice"


def _option_texts(question: Question) -> list[str]:
    if isinstance(question, Choice | Noul):
        given: dict = question.criteria or {}
        return [option_text(name, given.get(name)) for name in question.outcomes]
    return [option_text(str(level), text) for level, text in enumerate(question.criteria)]


def _as_question(statement: str) -> str:
    """The form that every statement had in training."""
    if not (text := statement.strip()) or text.endswith("?"):
        return statement
    text = text if text[1:2].isupper() else text[0].lower() + text[1:]
    return f"Is this scenario one where: {text.removesuffix('.')}?"
