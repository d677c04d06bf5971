"""`turnout import` on folders of images, and on tables that name images."""

import json
import shutil
from io import BytesIO

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import read_labelled
from turnout.training.importing.job import Import
from turnout.training.importing.table_cases import TableOptions


def png(shade):
    Image.new("RGB", (200, 100), (shade, 0, 0)).save(file := BytesIO(), "PNG")
    return file.getvalue()


def shades(cases):
    return [case.images[0].decode().pixels.getpixel((0, 0))[0] for case in cases]


@pytest.fixture
def load(tmp_path):
    """Writes these files under `data`, imports some paths there, and returns the cases and the summary."""

    def run(files, *paths, **options):
        for name, content in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        job = Import(paths=[tmp_path / "data" / path for path in paths or ["."]], tables=TableOptions(**options))
        summary = job.write(tmp_path / "cases.jsonl", overwrite=True)
        return read_labelled([tmp_path / "cases.jsonl"]), "\n".join(summary).replace(f"{tmp_path}/data/", "")

    return run


PETS = {"cat/a.png": png(1), "cat/2024/B.PNG": png(2), "dög/a b.png": png(3)}


def test_each_folder_is_a_label_and_all_else_is_counted_or_named(load):
    strays = dict.fromkeys([".DS_Store", "cat/._a.png", "__MACOSX/cat/a.png", "cat/notes.json"], "{}")
    cases, summary = load(PETS | strays | {"loose.png": png(4), "cat/cut.png": png(5)[:80], "dög/empty.jpg": b""})
    assert list(zip(shades(cases), (case.labels["label"] for case in cases), strict=True)) == [
        (2, "cat"),
        (1, "cat"),
        (3, "dög"),
    ]
    assert "hidden, or are not images: 4," in summary
    assert "in no label's folder: 1, in loose.png" in summary
    assert "cannot be read: 2." in summary
    assert "cat/cut.png" in summary
    assert "the image is empty" in summary


def test_the_folders_of_the_labels_may_be_named_one_by_one(load):
    cases, _ = load({"yes/a.png": png(1), "no/a.png": png(2)}, "yes", "no", instructions="Is it red?")
    assert [case.labels["label"] for case in cases] == [True, False]
    assert cases[0].questions["label"].instructions == "Is it red?"


def test_the_parts_of_a_data_set_are_not_taken_for_labels(load):
    with pytest.raises(TurnoutError, match="Import one at a time"):
        load({"train/cat/a.png": png(1), "Test/dog/a.png": png(2)})


def test_cases_open_from_anywhere_and_move_with_their_images(load, tmp_path, tmp_path_factory, monkeypatch):
    load(PETS)
    assert b'"case_format":3' in (tmp_path / "cases.jsonl").read_bytes()  # So that no older release drops the images.
    moved = shutil.move(tmp_path, tmp_path_factory.mktemp("elsewhere") / "moved")
    monkeypatch.chdir(moved.parent)
    cases = read_labelled([moved.relative_to(moved.parent) / "cases.jsonl"])
    monkeypatch.chdir("/")
    assert shades(cases) == [2, 1, 3]


def test_a_table_beside_its_images_is_read_in_place_of_their_folders(load):
    rows = "File_Name,label\ncat\\a.png,red\ncat/gone.png,red\n,red\nhttps://example.com/a.png,red\ndög/a b.png,dark\n"
    cases, summary = load(PETS | {"labels.csv": rows})
    assert (shades(cases), [case.labels["label"] for case in cases]) == ([1, 3], ["red", "dark"])
    for expected in ("labels.csv:3, image cat/gone.png: there is no such file", "never fetches", "with no image: 1"):
        assert expected in summary


def test_a_table_of_texts_reads_its_images_only_when_told_to_and_says_so(load):
    files = PETS | {"t.csv": "text,image,label\none,cat/a.png,x\ntwo,dög/a b.png,z\n"}
    cases, summary = load(files, "t.csv")
    assert not cases[0].has_images
    assert "name it with --image-column" in summary
    cases, _ = load(files, "t.csv", image_column="image")
    assert (shades(cases), [case.state for case in cases]) == ([1, 3], ["one", "two"])


def test_parquet_may_hold_the_images_themselves(load):
    images = [{"bytes": png(7), "path": "x.png"}, {"bytes": None, "path": "cat/a.png"}]
    pq.write_table(pa.table({"image": images, "label": ["x", "z"]}), file := BytesIO())
    assert shades(load(PETS | {"t.parquet": file.getvalue()}, "t.parquet")[0]) == [7, 1]


@pytest.mark.parametrize(
    ("units", "table"),
    [
        ("pixels", "image,xmin,ymin,xmax,ymax\n{0},20,25,201,75\n{0},0.1,0.25,1,0.75\n{0},20,25,640,480"),
        ("fractions", "right;bottom;image;top;left\n1;0,75;{0};0,25;0,1\n200;75;{0};25;20\n0,1;1;{0};0;0,5"),
    ],
)
def test_a_box_is_read_in_the_stated_units_and_one_in_others_is_skipped(load, units, table):
    (case,), summary = load(PETS | {"t.csv": table.format("cat/a.png")}, "t.csv", box=units, instructions="the cat")
    assert case.labels == {"box": {"top": 0.25, "bottom": 0.75, "left": 0.1, "right": 1}}
    assert case.questions["box"].instructions == "the cat"
    assert f"no rectangle inside their image, in {units}: 2" in summary


def test_a_box_and_other_labels_share_a_row(load, tmp_path):
    questions = {"where": {"type": "box", "instructions": "the cat"}, "asleep": {"type": "noul", "instructions": "So?"}}
    table = "image,asleep,xmin,ymin,xmax,ymax\ncat/a.png,yes,0,0,100,50\ndög/a b.png,no,,,,"
    files = PETS | {"t.csv": table, "q.json": json.dumps(questions)}
    cases, _ = load(files, "t.csv", box="pixels", questions=tmp_path / "data" / "q.json")
    assert [sorted(case.labels) for case in cases] == [["asleep", "where"], ["asleep"]]
