"""Recording, feedback, and importing what was recorded."""

import sqlite3
from contextlib import closing

import httpx
import pytest
import tiny
from dialects import PATHS, QUESTIONS, post
from running import banner, disk_limit, serving, started, until
from test_training import make_cases

from turnout.engine import Decider
from turnout.heads.errors import TurnoutError
from turnout.training.calibrate import calibrate
from turnout.training.evaluate import compare
from turnout.training.importing import Import
from turnout.training.truth import OPINION, read_labelled


def feedback(url, request_id, **labels):
    return httpx.post(f"{url}/v1/feedback", json={"request_id": request_id, "labels": labels}, trust_env=False)


def query(path, sql):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def recorded(url, result):
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith(f'turnout_records_total{{result="{result}"')
    )


def test_outcomes_and_opinions_are_imported_apart(decider, folder_of, tmp_path):
    path = tmp_path / "my traffic?.db"
    with (
        Decider(folder_of("biased")) as other,
        serving(other) as hosted,
        serving(decider, upstream=hosted, record=path) as url,
    ):
        for route in PATHS:
            response = post(url, route, state="password: hunter22")
            request_id = response.json().get("id", response.headers["x-request-id"])
            assert feedback(url, request_id, team="shipping", sure=False).status_code == 200
        assert feedback(url, request_id, team=None).status_code == 200
        assert [feedback(url, request_id, **bad).status_code for bad in ({"team": "x"}, {"x": 1}, {"sure": None})] == [
            400
        ] * 3
        assert feedback(url, "unknown", sure=True).status_code == 404
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
        summary = Import(paths=[path]).write(tmp_path / "cases.jsonl")  # While the server still has it open.
    cases = read_labelled([tmp_path / "cases.jsonl"])
    assert [case.labels for case in cases[::2]] == [{"team": t, "sure": "false"} for t in ["shipping"] * 3 + [None]]
    for case in cases[1::2]:
        assert (case.labels, case.tags, list(case.questions)) == ({}, [OPINION], ["rush"])
        assert case.soft_labels["rush"] == pytest.approx(cases[1].soft_labels["rush"])
        assert case.questions["rush"].model_dump() == QUESTIONS["rush"]
    assert {case.state for case in cases} == {"password: [secret]"}
    assert [case["id"] for case in Import(paths=[path], opinions=False).cases()] == [case.id for case in cases[::2]]
    assert "outcomes on which the upstream was" in summary[1]


def test_opinions_never_count_as_truth(dense, tmp_path):
    opinions = [case.model_copy(update={"tags": [OPINION]}) for case in make_cases(40, seed=1)]
    [mixed] = compare([str(dense)], make_cases(10) + opinions, {})
    assert [mixed["slices"][title]["labels"] for title in ("all", "agreement with the upstream")] == [30, 120]
    assert "team: 10 labels" in "\n".join(calibrate(str(dense), make_cases(10) + opinions, tmp_path / "a", 0.05, False))
    assert "disagreeing with the upstream" in calibrate(str(dense), opinions, tmp_path / "b", 0.05, False)[0]


def test_a_full_file_fails_no_request_and_counts_what_it_missed(decider, tmp_path):
    path = tmp_path / "recording.db"
    with serving(decider, record=path, record_gib=1 / 8192) as url:
        replies = [post(url, state=tiny.words(600, n)) for n in range(40)]
        assert {reply.status_code for reply in replies} == {200}
        assert feedback(url, replies[0].headers["x-request-id"], sure=True).status_code == 200
        written, missed = recorded(url, "written"), recorded(url, "file_full")
    assert 0 < written == 40 - missed < 40
    assert path.stat().st_size <= 128 << 10
    assert (
        f"Skipped {missed:.0f} requests that the server could not record"
        in Import(paths=[path]).write(tmp_path / "c")[2]
    )


def test_it_survives_a_kill_and_a_full_disk(dense, tmp_path):
    path, confirmed = tmp_path / "recording.db", []

    for limit in (None, disk_limit(400_000), None):
        with started("serve", dense, "--port", 0, "--record", path, preexec_fn=limit) as process:
            url = banner(process)[1]
            for n in range(40 if limit else 3):
                request_id = post(url, state=tiny.words(300, n)).raise_for_status().headers["x-request-id"]
                confirmed += [request_id] * feedback(url, request_id, sure=True).is_success
            if limit:
                until(lambda: recorded(url, "write_failed"))  # noqa: B023
            post(url)  # Killed with this one on its way to the disk.
    assert query(path, "PRAGMA integrity_check") == [("ok",)]
    joined = query(path, "SELECT id FROM requests JOIN outcomes ON id = request_id ORDER BY requests.rowid")
    assert [request_id for (request_id,) in joined] == confirmed
    assert len(confirmed) >= 6


def test_other_files_and_later_versions_are_left_alone(decider, tmp_path):
    (tmp_path / "notes").write_text("my notes, which are not a database")
    query(tmp_path / "other.db", "CREATE TABLE mine (x)")
    with serving(decider, record=tmp_path / "later.db"):
        pass
    query(tmp_path / "later.db", "PRAGMA user_version = 2")
    for name, words in (("notes", "not a database"), ("other.db", "not one of"), ("later.db", "Upgrade")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(TurnoutError, match=words), serving(decider, record=tmp_path / name):
            pass
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(TurnoutError, match="Upgrade"):
        Import(paths=[tmp_path / "later.db"]).write(tmp_path / "cases.jsonl")
