"""Recording, feedback, and importing what was recorded."""

import json
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import tiny
from consoles import query, upstream_against
from dialects import PATHS, QUESTIONS, body, post
from faults import paused
from running import banner, disk_limit, serving, started, until
from tickets import make_cases
from upstreams import answering, scripted

from turnout.engine import Decider
from turnout.heads.errors import TurnoutError
from turnout.heads.recording import FORMAT_VERSION
from turnout.training.calibrate import calibrate
from turnout.training.cases.truth import OPINION, labelled_part, read_labelled
from turnout.training.importing.job import Import
from turnout.training.importing.readers.audit_rates import infer_chances
from turnout.training.judging.evaluate import evaluate_each
from turnout.training.state import StateOptions

VERSION_1 = Path(__file__).parents[1] / "stored" / "recording-v1"
SECRET = "Zq8xT3vLw9Rk2mPd7HcY5nB4"


def feedback(url, request_id, **labels):
    return httpx.post(f"{url}/v1/feedback", json={"request_id": request_id, "labels": labels}, trust_env=False)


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
    assert [case.labels for case in cases[::2]] == [{"team": t, "sure": False} for t in ["shipping"] * 4 + [None]]
    assert all(case.opinions.keys() == {"team", "sure"} and not case.chances for case in cases[::2])
    for case in cases[1::2]:
        assert (case.labels, case.tags, list(case.soft_labels)) == ({}, [OPINION], ["rush"])
        assert list(case.questions) == list(QUESTIONS)
        assert case.soft_labels["rush"] == pytest.approx(cases[1].soft_labels["rush"])
        assert case.questions["rush"].model_dump() == QUESTIONS["rush"]
    assert {case.state for case in cases} == {"password: [secret]"}
    without_opinions = list(Import(paths=[path], opinions=False).cases())
    assert [case["id"] for case in without_opinions] == [case.id for case in cases[::2]]
    assert not any("opinions" in case for case in without_opinions)
    assert " of the 10 questions with both its answer and a true outcome" in summary[-1]


def test_opinions_never_count_as_truth(dense, tmp_path):
    opinions = [case.model_copy(update={"tags": [OPINION]}) for case in make_cases(40, seed=1)]
    [mixed] = (each.result for each in evaluate_each([str(dense)], make_cases(10) + opinions, {}))
    assert [mixed["slices"][title]["labels"] for title in ("all", "agreement with the upstream")] == [30, 120]
    lines = calibrate(str(dense), make_cases(10) + opinions, tmp_path / "a", 0.05, False)
    assert "10 true outcomes and 40 answers of the upstream's" in lines[0]
    assert "differ from the upstream's" in calibrate(str(dense), opinions, tmp_path / "b", 0.05, False)[0]


def test_a_full_file_fails_no_request_and_counts_what_it_missed(decider, tmp_path):
    path = tmp_path / "recording.db"
    with serving(decider, record=path, record_gib=1 / 4096) as url:
        replies = [post(url, state=tiny.words(1200, n)) for n in range(40)]
        assert {reply.status_code for reply in replies} == {200}
        assert feedback(url, replies[0].headers["x-request-id"], sure=True).status_code == 200
        written, missed = recorded(url, "written"), recorded(url, "file_full")
    assert 0 < written == 40 - missed < 40
    assert path.stat().st_size <= 256 << 10
    summary = "\n".join(Import(paths=[path]).write(tmp_path / "cases.jsonl"))
    assert f"Skipped requests that the server could not record (file_full): {missed:.0f}," in summary


def test_it_survives_a_kill_and_a_full_disk(dense, decider, tmp_path):
    path, confirmed = tmp_path / "recording.db", []

    def send_with_feedback(url, count):
        for n in range(count):
            request_id = post(url, state=tiny.words(300, n)).raise_for_status().headers["x-request-id"]
            if feedback(url, request_id, sure=True).is_success:
                confirmed.append(request_id)

    with serving(decider, record=path) as url:
        send_with_feedback(url, 3)
    with started("serve", dense, "--port", 0, "--record", path, preexec_fn=disk_limit(400_000)) as process:
        url = banner(process)[1]
        send_with_feedback(url, 40)
        until(lambda: recorded(url, "write_failed"))
        post(url)  # Killed with this one on its way to the disk.
    with serving(decider, record=path) as url:
        send_with_feedback(url, 3)
    assert query(path, "PRAGMA integrity_check") == [("ok",)]
    joined = query(path, "SELECT id FROM requests JOIN outcomes ON id = request_id ORDER BY requests.rowid")
    assert [request_id for (request_id,) in joined] == confirmed
    assert 6 < len(confirmed) < 46


def test_no_secret_reaches_the_disk_and_feedback_may_still_name_its_option(decider, tmp_path):
    options = [f"sk-{SECRET}a", f"sk-{SECRET}b"]
    name = f"sk-{SECRET}c"
    asked = {
        "model": "jev-latest",
        "session_id": f"sk-{SECRET}",
        "state": {"Authorization": "Basic dXNlcjpwdw==", "password": 12345678, "api_key": {"value": SECRET}},
        "questions": {
            name: {"type": "choice", "instructions": f"Is token={SECRET} it?", "criteria": dict.fromkeys(options)},
            "level": {"type": "score", "criteria": ["low", {"password": SECRET}]},
        },
    }
    with serving(decider) as hosted, serving(decider, upstream=hosted, record=tmp_path / "db") as url:
        replies = [httpx.post(f"{url}/api/alpha/decisions", json=asked, trust_env=False).json() for _ in range(3)]
        for reply, option in zip(replies, options, strict=False):
            assert feedback(url, reply["id"], **{name: option, "level": 1}).status_code == 200
        until(lambda: query(tmp_path / "db", "SELECT count(answers) FROM requests") == [(3,)])
        assert (tmp_path / "db-wal").stat().st_size
        on_disk = b"".join(file.read_bytes() for file in tmp_path.iterdir()).decode("latin-1")
    assert not any(secret in on_disk for secret in (SECRET, "dXNlcjpwdw", '"password":12345678'))
    assert list(replies[0]["answers"][name]["probabilities"]) == options

    summary = Import(paths=[tmp_path / "db"], state=StateOptions(mask_secrets=False)).write(tmp_path / "cases.jsonl")
    first, second, opinion = read_labelled([tmp_path / "cases.jsonl"])
    assert [first.labels["[secret]"], second.labels["[secret]"]] == list(first.questions["[secret]"].criteria)
    assert first.labels["level"] == 1 and opinion.soft_labels.keys() == {"[secret]", "level"}
    assert first.imported_with.mask_secrets and "--no-mask cannot" in summary[-1]


def test_a_shadowed_request_is_on_the_disk_with_its_reply_and_our_answer_follows(local, tmp_path):
    path, written = tmp_path / "db", "SELECT count(upstream_answers), count(answers) FROM requests"
    with scripted(200, answering()) as (upstream, _), serving(local, upstream=upstream, record=path) as url:
        with paused(local.engine):
            for number in range(1, 6):
                request_id = post(url, state=f"held back {number}").headers["x-request-id"]
                assert query(path, written) == [(number, 0)]
            assert feedback(url, request_id, rush=0, sure=True).status_code == 200
        until(lambda: query(path, written) == [(5, 5)])
        assert recorded(url, "written") == 5
    case = next(case for case in Import(paths=[path]).cases() if "labels" in case)
    assert json.dumps([case["labels"], case["opinions"]], sort_keys=True) == (
        '[{"rush": 0, "sure": true}, {"rush": 1, "sure": true}]'
    )


def test_a_kill_in_shadow_mode_loses_nothing_that_was_answered(dense, tmp_path):
    with (
        scripted(200, answering()) as (upstream, _),
        started("serve", dense, "--port", 0, "--upstream", upstream, "--record", tmp_path / "db") as process,
    ):
        url = banner(process)[1]
        answered = [post(url, state=tiny.words(2000, n)).headers["x-request-id"] for n in range(20)]
    assert [case["id"] for case in Import(paths=[tmp_path / "db"]).cases()] == [f"{id_}.upstream" for id_ in answered]
    assert query(tmp_path / "db", "PRAGMA integrity_check") == [("ok",)]


def test_replies_go_on_while_the_file_is_locked(local, tmp_path):
    with scripted(200, answering()) as (upstream, _), serving(local, upstream=upstream, record=tmp_path / "db") as url:
        with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert [post(url).status_code for _ in range(3)] == [200] * 3
            assert recorded(url, "written") == 0
        until(lambda: recorded(url, "written") == 3)


def test_each_label_has_the_chance_that_it_had_in_its_own_run(local, tmp_path):
    path, runs = tmp_path / "db", {"shadow": None, "half": 0.5, "quarter": 0.25, "none": 0}
    random.seed(0)
    with scripted(200, upstream_against(local)) as (upstream, _), httpx.Client(trust_env=False) as client:
        for run, share in runs.items():
            fallback = {} if share is None else {"upstream_mode": "fallback", "audit_share": share}
            with serving(local, upstream=upstream, record=path, **fallback) as url:
                for number in range(40):  # `sure` is always accepted, and `team` never.
                    asked = body("/v1/systemone", run, ["sure", "team"] if number % 2 else ["sure"])
                    reply = client.post(f"{url}/v1/systemone", json=asked)
                    if number % 4 == 0:
                        feedback(url, reply.headers["x-request-id"], sure=True).raise_for_status()
    summary = Import(paths=[path]).write(tmp_path / "cases.jsonl")
    cases = [json.loads(line) for line in (tmp_path / "cases.jsonl").read_text().splitlines()]
    for run, share in runs.items():
        opinions = [case for case in cases if case["state"] == run and "soft_labels" in case]
        outcomes = [case for case in cases if case["state"] == run and "labels" in case]
        audited = [case for case in opinions if "sure" in case["soft_labels"]]
        assert sum("team" in case["questions"] for case in opinions) == 20
        assert {len(case["questions"]) for case in audited} == (set() if share == 0 else {1, 2})
        chances = {"sure": share} if share else None
        assert all(case.get("chances") == (chances if case in audited else None) for case in opinions)
        assert len(outcomes) == 10 and not any("chances" in case for case in outcomes)
        assert all(case.get("opinion_chances") == (chances if "opinions" in case else None) for case in outcomes)
    assert "own answer to 40 of the questions" in summary[-1] and "checked none" in summary[-1]


def test_a_version_1_recording_imports_whole_and_is_not_changed(tmp_path):
    """Turnout 0.2.0 recorded it in shadow mode, then in fallback mode with audits, and imported it as cases.jsonl."""
    path = Path(shutil.copy(VERSION_1 / "recording.db", tmp_path))
    summary = "\n".join(Import(paths=[path]).write(tmp_path / "cases.jsonl"))
    assert path.read_bytes() == (VERSION_1 / "recording.db").read_bytes()
    (outcome, *now), (_, *then) = (read_labelled([folder / "cases.jsonl"]) for folder in (tmp_path, VERSION_1))
    assert outcome.state == {"task": "t-1", "password": "[secret]"}
    assert outcome.labels == {"sure": False, "rush": 1, "team": None}
    assert outcome.opinions == {"sure": True, "rush": 1, "team": "billing"}
    sound = [case for case in then if case.state != "percentages"]
    assert [labelled_part(case).model_copy(update={"chances": {}, "imported_with": None}) for case in now] == sound
    assert summary.count("Skipped malformed answers") == 1 and "estimated" in summary
    audited = [case for case in now if case.state.startswith("fallback") and "sure" in case.soft_labels]
    assert all(case.chances == ({"sure": len(audited) / 50} if case in audited else {}) for case in now)
    assert next(Import(paths=[path], state=StateOptions(mask_secrets=False)).cases())["state"]["password"] == 12345678


def test_a_server_upgrades_a_version_1_recording_and_goes_on_writing(local, tmp_path):
    path = Path(shutil.copy(VERSION_1 / "recording.db", tmp_path))
    rows, cases = query(path, "SELECT * FROM requests"), list(Import(paths=[path]).cases())
    with scripted(200, answering()) as (upstream, _), serving(local, upstream=upstream, record=path) as url:
        new_id = post(url).headers["x-request-id"]
        assert feedback(url, rows[-1][0], sure=False).status_code == 200
    assert query(path, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    assert [row[:10] for row in query(path, "SELECT * FROM requests")[:-1]] == rows
    *earlier, outcome, new = Import(paths=[path]).cases()
    assert earlier == cases and outcome["labels"] == {"sure": False} and new["id"] == f"{new_id}.upstream"


@pytest.mark.parametrize("seed", range(5))
def test_audit_rates_are_inferred_for_each_run(seed):
    rng, rates = random.Random(seed), [1] * 1000 + [0.02] * 10_000 + [0.2] * 3000
    accepted = [rng.random() < 0.6 for _ in rates]
    # One call in ten fails, which says nothing of the audit rate.
    answered = [rng.random() < 0.9 * (rate if ours else 1) for ours, rate in zip(accepted, rates, strict=True)]
    chances = infer_chances(accepted, answered)
    assert {chance for chance, ours in zip(chances, accepted, strict=True) if not ours} == {1}
    for middle in (500, 6000, 12_500):
        assert chances[accepted.index(True, middle)] == pytest.approx(rates[middle], rel=0.25)
    stood_for = sum(1 / chance for chance, *both in zip(chances, accepted, answered, strict=True) if all(both))
    assert stood_for == pytest.approx(0.9 * sum(accepted), rel=0.03)


def test_other_files_and_later_versions_are_left_alone(decider, tmp_path):
    (tmp_path / "notes").write_text("my notes, which are not a database")
    query(tmp_path / "other.db", "CREATE TABLE mine (x)")
    with serving(decider, record=tmp_path / "later.db"):
        pass
    query(tmp_path / "later.db", f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    for name, words in (("notes", "not a database"), ("other.db", "not one of"), ("later.db", "Upgrade")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(TurnoutError, match=words), serving(decider, record=tmp_path / name):
            pass
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(TurnoutError, match="Upgrade"):
        Import(paths=[tmp_path / "later.db"]).write(tmp_path / "cases.jsonl")
