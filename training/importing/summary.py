"""What an import read, made and left out, and the lines that tell the user."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from turnout.training.cases.corrections import CORRECTION
from turnout.training.cases.truth import OPINION, PICKED, POST_ERROR

MAX_PLACES = 5
MAX_UNREADABLE_IMAGES = 20  # So many are named, each with its fault.
MAX_REASONS = 50  # A reason may quote a record, so a file could have one for each of its lines.
MEANING_OF_TAGS = {
    POST_ERROR: "right after a tool call that failed",
    OPINION: "labelled with the upstream's answers, not with true outcomes",
    CORRECTION: "whose labels will replace the old ones",
    PICKED: "to learn from, which will set no threshold",
}


class Skips:
    """What was left out, by reason, with the first few places. A reason is a plural, as in "rows with no label"."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, place: str, count: int = 1) -> None:
        if reason not in self.counts and len(self.counts) >= MAX_REASONS:
            reason = "others, for further reasons"
        self.counts[reason] += count
        places = self._places[reason]
        if len(places) <= MAX_PLACES and place not in places:  # One more than is shown, to know that there are more.
            places.append(place)

    def describe(self) -> list[str]:
        lines = []
        for reason, places in self._places.items():
            shown = ", ".join(places[:MAX_PLACES])
            if len(places) > MAX_PLACES:
                shown += " and elsewhere"
            lines.append(f"Skipped {reason}: {self.counts[reason]:,}, in {shown}")
        return lines


class Summary:
    def __init__(self) -> None:
        self.skips = Skips()
        self.files_by_format: Counter[str] = Counter()
        self.image_folders = 0
        self.episodes = 0
        self.cases = 0
        self.shown: list[str] = []  # The lines of `--show`.
        # Of a recording's true outcomes, those for which it has the upstream's answer too.
        self.outcomes_compared = 0
        self.outcomes_upstream_got_right = 0
        self._labels_by_question: Counter[str] = Counter()
        self._cases_by_tag: Counter[str] = Counter()
        self._notes: dict[str, None] = {}  # An ordered set.
        self._unreadable_images = 0
        self._image_faults: list[str] = []

    def count_case(self, case: Mapping[str, Any]) -> None:
        self.cases += 1
        for question in case.get("labels", ()):
            self._labels_by_question[question] += 1
        for tag in case.get("tags", ()):
            self._cases_by_tag[tag] += 1

    def note(self, line: str) -> None:
        """The same line is shown only once."""
        self._notes[line] = None

    def unreadable_image(self, place: str, fault: str) -> None:
        self._unreadable_images += 1
        if len(self._image_faults) < MAX_UNREADABLE_IMAGES:
            self._image_faults.append(f"  {place}, {fault}")

    def lines(self) -> list[str]:
        files = [f"{counted(count, 'file')} ({name})" for name, count in self.files_by_format.items()]
        files += [f"{counted(self.image_folders, 'folder')} of images"] if self.image_folders else []
        lines = [f"Read {', '.join(files) or 'no files'}"]
        if self.episodes:
            lines.append(f"Made {counted(self.cases, 'case')} from {counted(self.episodes, 'run')} of an agent")
        elif self.cases:
            lines.append(f"Made {counted(self.cases, 'case')}")
        for question, count in self._labels_by_question.items():
            lines.append(f"  {count:,} with an answer to the question {question!r}")
        for tag, count in self._cases_by_tag.items():
            lines.append(f"  {count:,} {MEANING_OF_TAGS.get(tag, 'with a tag of their own')} (tagged {tag})")
        if self.outcomes_compared:
            lines.append(
                f"The upstream was right on {self.outcomes_upstream_got_right:,} of the "
                f"{counted(self.outcomes_compared, 'question')} with both its answer and a true outcome"
            )
        if count := self._unreadable_images:
            which = f" The first {MAX_UNREADABLE_IMAGES} are:" if count > MAX_UNREADABLE_IMAGES else ""
            lines += [f"Skipped images that are missing or cannot be read: {count:,}.{which}", *self._image_faults]
        return [*self.shown, *lines, *self.skips.describe(), *self._notes]


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
