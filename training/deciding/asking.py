"""The rows of a table as requests."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from turnout.heads.bases.files import locate
from turnout.heads.calibration.keys import listed_texts, option_names
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
from turnout.heads.questions import Question
from turnout.training.importing.readers.table import FileOptions, TableRow, open_tables
from turnout.training.importing.summary import Skips
from turnout.training.importing.tables.cells import plain
from turnout.training.importing.tables.columns import TEXT_NAMES, Column, Columns, image_column, text_columns
from turnout.training.importing.tables.labels import some_of
from turnout.training.importing.tables.questions_file import read_questions


@dataclass(frozen=True)
class Training:
    """What a decider's folder says of its cases."""

    questions: dict[str, Question] = field(default_factory=dict)
    text_columns: Sequence[str] = ()
    needs_image: bool = False

    @classmethod
    def of(cls, model: str | None) -> "Training":
        """Empty for a model that Turnout neither trained nor calibrated."""
        path = locate(model).path / folder.MANIFEST if model else None
        if path is None or not path.exists():
            return cls()
        manifest = folder.read_json(path, folder.Manifest)
        return cls(
            manifest.questions or _learned_by_set_head(manifest),
            manifest.text_columns or (),
            manifest.head == "patches",
        )


class UnansweredTable:
    """Making one checks the table and its options, so that a mistake shows before a model is loaded."""

    def __init__(
        self,
        path: Path,
        model: str | None,
        named_columns: Sequence[str],
        questions: Path | None,
        files: FileOptions,
        image_name: str | None = None,
    ) -> None:
        training = Training.of(model)
        self.path = path
        self.questions = read_questions(questions) if questions else training.questions
        if not self.questions:
            raise TurnoutError(
                f"{path} is a table, so it has no questions, and {model or 'the default model'} has no fixed ones. "
                "Give them with --questions FILE."
            )
        self.skips = Skips()
        columns, self._field_names = _state_columns(named_columns, training.text_columns)
        if training.needs_image and not self._field_names:  # It learned from no column of text, so it is shown none.
            columns = []
        image = image_column(image_name, is_needed=training.needs_image)
        self.table, *others = open_tables(path, Columns(columns, image=image), files, self.skips, every_column=True)
        if others:
            raise TurnoutError("`turnout decide` answers one sheet at a time. Give --sheet once.")
        self.total = 0
        for row in self.table.rows():
            if row.problem:
                self.skips.add(row.problem, row.place)
            else:
                self.total += 1
                self._images_of(row)
        if not self.total:
            raise TurnoutError("\n".join([f"{path} has no rows to answer.", *self.skips.describe()]))

    def describe(self) -> list[str]:
        asked = f"Asking {some_of(self.questions)} of {self.table.describe_state()}."
        return [asked, *self.table.notes(), *self.skips.describe()]

    def cases(self) -> Iterator[Case]:
        """A case's `id` is its row's number under the header."""
        blank = Case(id=0, state="", questions=self.questions)
        for row in self.table.rows():
            if not row.problem:
                fields = {"id": row.number, "state": row.state(self._field_names), "images": self._images_of(row)}
                yield blank.model_copy(update=fields)

    def _images_of(self, row: TableRow) -> list[Asset]:
        """A file that is missing or broken shows only later, as that row's error."""
        try:
            return list(filter(None, [self.table.image_of(row)]))
        except TurnoutError as error:
            raise TurnoutError(f"{row.place}, {error}") from None


def _state_columns(named: Sequence[str], trained_on: Sequence[str]) -> tuple[list[Column], Sequence[str]]:
    """The table's text columns, and the names of the state's fields. A decider must see the fields that it knows."""
    if not trained_on:
        return text_columns(named), named
    if not named:
        if len(trained_on) == 1:
            return [Column(list(dict.fromkeys([*trained_on, *TEXT_NAMES])), "--text-column")], trained_on
        return text_columns(trained_on), trained_on
    if len(named) != len(trained_on):
        raise TurnoutError(
            f"This decider was trained on the text in {some_of(trained_on)}. "
            "Give one --text-column for each of those, in that order, or none if the table names them alike."
        )
    # Columns that keep their names keep their places. The others fill the remaining places in order.
    known, given = set(map(plain, trained_on)), set(map(plain, named))
    renamed = iter([name for name in named if plain(name) not in known])
    return text_columns([name if plain(name) in given else next(renamed, name) for name in trained_on]), trained_on


def _learned_by_set_head(manifest: folder.Manifest) -> dict[str, Question]:
    """A folder of format 3 has only these examples. One whose options varied has stand-ins, and is left out."""
    learned = manifest.repertoire.questions if manifest.repertoire else []
    uses = Counter(each.name for each in learned)
    return {
        each.name: each.example
        for each in learned
        if each.example and uses[each.name] == 1 and each.options == option_names(listed_texts(each.example))
    }
