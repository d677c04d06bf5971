"""From labelled tables to cases. Each row is a case, and each label column a question."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from turnout.heads.cases import ImportSettings
from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.images import Asset
from turnout.heads.masking.requests import mask_request, mask_value
from turnout.heads.questions import Box, Edges, Question, Request, as_text
from turnout.training.importing.groups import group_name
from turnout.training.importing.readers.table import FileOptions, Table, TableRow, open_tables
from turnout.training.importing.summary import Skips, Summary, counted
from turnout.training.importing.tables import labels
from turnout.training.importing.tables.cells import cell_text, plain
from turnout.training.importing.tables.columns import LABEL_NAMES, Column, Columns, image_column, text_columns
from turnout.training.importing.tables.image_cells import BOX_COLUMNS, BoxUnits, box_in
from turnout.training.importing.tables.labels import SOLE_QUESTION, Labelling, some_of
from turnout.training.importing.tables.questions_file import read_questions, write_questions

BOX_QUESTION = "box"  # Its name, unless --questions gives another.
WHY_EMPTY = "A list of several labels counts as none, and so does a formula whose result was not saved."


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """What a user says of the tables to import. docs/tables.md describes each."""

    text_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    questions: Path | None = None
    instructions: str | None = None
    image_column: str | None = None
    box: BoxUnits | None = None  # Each row has a box's edges, in these units.
    files: FileOptions = field(default_factory=FileOptions)

    @property
    def columns_were_named(self) -> bool:
        """If so, the user has said that the files are tables, even those that look like traces."""
        return bool(self.text_columns or self.label_columns or self.questions or self.image_column or self.box)


class TableImport:
    """The tables of one import. They share their questions, so each is read twice: for those, then for the cases."""

    def __init__(self, options: TableOptions, group_by: str | None, mask_secrets: bool, summary: Summary) -> None:
        if options.instructions and (options.questions or len(options.label_columns) > 1):
            raise TurnoutError("--instructions words a table's only question. Put the wording in --questions instead.")
        self.paths: list[Path] = []
        self._options, self._mask_secrets, self._summary = options, mask_secrets, summary
        self._given = read_questions(options.questions) if options.questions else {}
        self._box_question = self._take_box_question()
        self._first_boxes: dict[int, Edges] = {}  # By a hash of a row's image and text.
        self._inferred: dict[str, Question] = {}
        self._group_by = group_by or "group"
        self._column_by_question = self._label_columns()
        group = Column([self._group_by], "--group-by", required=bool(group_by))
        self._columns = Columns(
            text=text_columns(options.text_columns),
            labels=list(self._column_by_question.values()),
            group=group,
            image=image_column(options.image_column, is_needed=bool(options.box)),
            box=BOX_COLUMNS if options.box else (),
        )

    def has_its_columns(self, fields: Sequence[str]) -> bool:
        return not self._columns.missing_from(fields)

    def check_opens(self, path: Path) -> None:
        """Raises the error that importing it would, if it is no table with the wanted columns."""
        open_tables(path, self._columns, self._options.files, Skips())

    def cases(self) -> Iterator[dict[str, Any]]:
        """They are masked already, if that is wanted, and say so in `imported_with`."""
        if not self.paths:
            return
        labellings = self._read_labels()
        if self._mask_secrets:
            labellings = _masked(labellings)
        # Every case holds these very objects, so a long list of options costs nothing for each row.
        questions = {name: each.question.model_dump(exclude_unset=True) for name, each in labellings.items()}
        questions |= {name: box.model_dump(exclude_unset=True) for name, box in self._box_question.items()}
        number = 0
        for table in self._tables(self._summary):
            field_names = self._options.text_columns or [plain(table.header[at]) for at in table.text_positions]
            settings = ImportSettings(mask_secrets=self._mask_secrets, text_columns=list(field_names) or None)
            imported_with = settings.model_dump(exclude_none=True)
            for row in table.rows():
                if row.problem:
                    self._summary.skips.add(row.problem, row.place)
                    continue
                try:
                    image = _readable_image(table, row)
                except TurnoutError as error:
                    self._summary.unreadable_image(row.place, str(error))
                    continue
                if not (row_labels := self._labels_of(table, row, labellings) | self._box_of(table, row, image)):
                    self._summary.skips.add("rows with no label", row.place)
                    continue
                number += 1
                state = row.state(field_names)
                case = {
                    "id": f"row{number}",
                    "state": mask_value(state) if self._mask_secrets else state,
                    "questions": {name: questions[name] for name in row_labels},
                    "labels": row_labels,
                }
                if image:
                    case["images"] = [image.as_json()]
                if table.group_position is not None and (group := cell_text(row.cells[table.group_position])):
                    case["group"] = group_name(self._group_by, group)
                yield case | {"imported_with": imported_with}

    def write_inferred_questions(self, cases: Path) -> None:
        if self._inferred:
            for line in write_questions(self._inferred, cases):
                self._summary.note(line)

    def _take_box_question(self) -> dict[str, Question]:
        """By its name. It is taken out of the given questions, since it has four columns and not one."""
        if not self._options.box:
            return {}
        given = [name for name, question in self._given.items() if question.needs_image]
        if len(given) > 1:
            raise TurnoutError(f"--box reads one box from each row, and {self._options.questions} asks for several.")
        if given:
            return {given[0]: self._given.pop(given[0])}
        if self._options.instructions and self._options.label_columns:
            raise TurnoutError("--instructions words a table's only question. Put the wording in --questions instead.")
        return {BOX_QUESTION: Box(type="box", instructions=self._options.instructions)}

    def _label_columns(self) -> dict[str, Column]:
        """By the name of its question."""
        named, given = self._options.label_columns, self._given
        if self._box_question and not named and not given:
            return {}
        if len({plain(name) for name in named}) < len(named):
            raise TurnoutError("--label-column names one column twice.")
        if len(named) <= 1 and len(given) <= 1:
            name = next(iter(given), SOLE_QUESTION)
            return {name: Column(named or (LABEL_NAMES if name == SOLE_QUESTION else [name]), "--label-column")}
        if not named or not given:
            return {name: Column([name], "--label-column") for name in named or given}
        spelt = {plain(name): name for name in given}
        for name in named:
            if plain(name) not in spelt:
                raise TurnoutError(
                    f"{self._options.questions} has no question named {name!r}, as the label column is. "
                    f"It has {some_of(given)}."
                )
        return {spelt[plain(name)]: Column([name], "--label-column") for name in named}

    def _tables(self, summary: Summary) -> Iterator[Table]:
        for path in self.paths:
            for table in open_tables(path, self._columns, self._options.files, summary.skips):
                for note in table.notes():
                    summary.note(note)
                yield table

    def _read_labels(self) -> dict[str, Labelling]:
        cells_by_question = {name: Counter[str]() for name in self._column_by_question}
        trial = Summary()  # The second reading counts the same rows for the user.
        for table in self._tables(trial):
            self._summary.note(_describe_columns(table))
            if not self._options.box and all(column.position_in(table.header) is not None for column in BOX_COLUMNS):
                self._summary.note(f"{table.grid.name} has boxes, which are read only with --box pixels or fractions.")
            self._count_labels(table, list(cells_by_question.values()), trial.skips)
        if not any(cells_by_question.values()) and not self._box_question:
            cause = (
                f"No row has both a text and a label. {WHY_EMPTY} To answer a table that has no labels, "
                "use `turnout decide`."
            )
            raise TurnoutError("\n".join([cause, *trial.skips.describe()]))
        return {name: self._labelling(name, cells) for name, cells in cells_by_question.items()}

    def _count_labels(self, table: Table, counts: list[Counter[str]], skips: Skips) -> None:
        """Adds to the counts of each label column's texts, and notes what looks amiss in the other columns."""
        never_filled = set(range(len(table.text_positions)))
        with_unnamed_cells = 0
        for row in table.rows():
            if row.problem:
                skips.add(row.problem, row.place)
                continue
            for cells, position in zip(counts, table.label_positions, strict=True):
                if text := _label_text(row.cells[position]):
                    cells[text] += 1
            if never_filled:
                never_filled = {index for index in never_filled if not row.texts[index]}
            with_unnamed_cells += any(map(cell_text, row.cells[len(table.header) :]))
        for index in sorted(never_filled):
            self._summary.note(f"{table.grid.name} has no text in {table.header[table.text_positions[index]]!r}.")
        if with_unnamed_cells:
            self._summary.note(
                f"{table.grid.name} has cells to the right of its last named column, in "
                f"{counted(with_unnamed_cells, 'row')}. They were not read. See that no text has spilt over into them."
            )

    def _labelling(self, name: str, cells: Counter[str]) -> Labelling:
        if name in self._given:
            labelling = labels.match(name, self._given[name], cells)
        else:
            labelling = labels.infer(name, cells, self._options.instructions)
        unused = Counter({cell: count for cell, count in cells.items() if cell not in labelling.label_by_cell})
        values = some_of(cell for cell, _ in unused.most_common())
        if labelling.label_by_cell:
            for note in labelling.notes:
                self._summary.note(note)
            if name not in self._given:
                self._inferred[name] = labelling.question
        elif not all(map(labels.has_no_value, cells)):
            raise TurnoutError(
                f"The column of the question {name!r} has only {values}, "
                f"and {self._options.questions} lists none of those as an answer to it."
            )
        else:
            self._summary.note(f"Left out the question {name!r}, since no row has a label for it. {WHY_EMPTY}")
        if unused:
            self._summary.note(f"These are no answers to {name!r}, so their cells count as empty: {values}.")
        return labelling

    def _labels_of(self, table: Table, row: TableRow, labellings: dict[str, Labelling]) -> dict[str, Any]:
        found = {}
        for (name, labelling), position in zip(labellings.items(), table.label_positions, strict=True):
            cell = row.cells[position]
            if (text := _label_text(cell)) in labelling.label_by_cell:
                found[name] = labelling.label_by_cell[text]
            elif text or (cell and isinstance(cell, list | dict)):
                self._summary.skips.add(f"cells that are not one answer to {name!r}", row.place)
        return found

    def _box_of(self, table: Table, row: TableRow, image: Asset | None) -> dict[str, Any]:
        """By the question's name. Empty if the row has none."""
        cells, units = [row.cells[position] for position in table.box_positions], self._options.box
        if not units or not image or not any(map(cell_text, cells)):
            return {}
        if not (edges := box_in(cells, units, image)):
            self._summary.skips.add(f"boxes that are no rectangle inside their image, in {units}", row.place)
            return {}
        asked = hash((image.source, as_text(row.texts)))
        if self._first_boxes.setdefault(asked, edges) != edges:
            self._summary.note(
                "Some rows give different boxes for the same image and text, and a box question has only one answer. "
                "Name the column that tells them apart with --text-column, or keep one row of each."
            )
        return dict.fromkeys(self._box_question, edges.as_json())


def _readable_image(table: Table, row: TableRow) -> Asset | None:
    """With its pixels, which are let go with the row. Only decoding finds a file that was cut short."""
    if table.image_position is None:
        return None
    if not (image := table.image_of(row)):
        raise BadRequest("image: the cell is empty.")
    return replace(image, decoded=image.decode())


def _label_text(cell: Any) -> str:
    """A list, as JSON and Parquet may have, is a label only if it has just one item."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    return "" if isinstance(cell, list | dict) else cell_text(cell)


def _describe_columns(table: Table) -> str:
    text = some_of(table.header[position] for position in table.text_positions)
    labelled = some_of(table.header[position] for position in table.label_positions + table.box_positions)
    if table.folder == Path(table.grid.name):
        return "Took each image's label from the name of its folder."
    if table.image_position is not None:
        return f"Took {table.describe_state()}, and the labels from {labelled}."
    return f"Took the text from {text}, and the labels from {labelled}."


def _masked(labellings: dict[str, Labelling]) -> dict[str, Labelling]:
    """Masking can rename a question or an option, so the labels follow."""
    if not labellings:
        return {}
    masking = mask_request(Request(state="", questions={name: each.question for name, each in labellings.items()}))
    option_names, masked = masking.option_names(), {}
    for name, masked_name in masking.question_names().items():
        renamed: dict[Any, str] = option_names[name]
        label_by_cell = {
            cell: renamed.get(label, label) if isinstance(label, str) else label
            for cell, label in labellings[name].label_by_cell.items()
        }
        masked[masked_name] = Labelling(masking.request.questions[masked_name], label_by_cell)
    return masked
