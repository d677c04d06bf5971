"""What the console reads from a recording and writes to it, and who may."""

import json
import random
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from consoles import console_of, query, upstream_against
from dialects import QUESTIONS, body, post
from running import serving, until
from upstreams import answering, scripted

from turnout.heads.errors import TurnoutError
from turnout.heads.recording import FORMAT_VERSION
from turnout.server.console import totals
from turnout.server.options import ServerOptions
from turnout.server.recording import counting
from turnout.server.recording.database import RecordingFile, open_to_write
from turnout.training.cases.truth import OPINION, PICKED
from turnout.training.importing.job import Import

STORED = Path(__file__).parents[1] / "stored"
SURE = {"sure": QUESTIONS["sure"]}


@pytest.fixture
def upstream(local):
    with scripted(200, upstream_against(local)) as (url, _):
        yield url


def share(count, total):
    return {"count": count, "total": total}


def test_it_names_the_blocker_counts_savings_and_keeps_deciders_apart(local, decider, upstream, tmp_path):
    options = {"upstream": upstream, "record": tmp_path / "db"}
    with console_of(decider, **options) as console:
        console.ask("the order", SURE)
        until(lambda: console.question("sure")["disagreed_otherwise"]["total"])
        assert "no calibration" in console.question("sure")["missing"][0]
        first = console.read("overview")["decider"]
    with console_of(local, **options, upstream_mode="fallback", audit_share=0) as console:
        for names in [["sure"]] * 3 + [["sure", "team"]] * 4 + [["sure", "team", "rush"]]:
            console.ask("the order", {name: QUESTIONS[name] for name in names})
        assert console.read("overview")["savings"]["tokens_are_metered"] is False
    with console_of(local, **options) as console:
        console.ask("the order", SURE)
        until(lambda: console.question("sure")["disagreed_when_accepted"]["total"])
        overview = console.read("overview")
        assert overview["blocker"] == {"question": "team", "requests": 5, "alone": 4}
        assert overview["savings"] == {
            "requests": 9,
            "calls_saved": 3,
            "tokens_saved": 300,
            "calls_savable": 4,
            "tokens_savable": 400,
            "tokens_are_metered": True,
        }
        assert [each["is_served"] for each in overview["deciders"]] == [True, False]
        assert console.question("sure")["accepted"] == share(9, 9)
        assert "58 more accepted answers" in console.question("sure")["missing"][0]
        assert "not among the decider's cases" in console.question("team")["missing"][0]
        assert console.question("sure", decider=first)["accepted"] == share(0, 1)
        points = console.read("history", decider=overview["decider"], question="team")["points"]
        assert [sum(point[field] for point in points) for field in ("requests", "saved", "asked")] == [9, 3, 5]


def test_only_labels_from_the_fair_sample_may_set_a_threshold(local, upstream, tmp_path):
    states = [*(f"order {number}" for number in range(22)), "new intent 1", "new intent 2", {"after_error": True}]
    with console_of(local, upstream=upstream, record=tmp_path / "db") as console:
        for state in states:
            console.ask(state, SURE | {"team": QUESTIONS["team"]})
        until(lambda: console.question("team")["disagreed_otherwise"] == share(0, 25))
        assert console.question("sure")["disagreed_when_accepted"] == share(2, 24)
        newest_first = [item["id"] for item in console.requests("sure", "all")]
        sample = [item["id"] for item in console.requests("sure", "sample")]
        assert sorted(sample) == sorted(newest_first) and sample not in (newest_first, newest_first[::-1])
        assert [len(console.requests(name, "deferred")) for name in ("sure", "team")] == [1, 25]
        assert [item["id"] for item in console.requests("sure", "after_error")] == newest_first[:1]

        picked, also_drawn = console.requests("sure", "disagreed")
        assert (picked["preview"], also_drawn["preview"]) == ("new intent 2", "new intent 1")
        [row, _] = console.read("request", id=picked["id"], name="sure")["outcomes"]
        assert row["ours"] == pytest.approx(1 - row["theirs"])
        for item in (picked, also_drawn):
            console.label(item, True, "disagreed")
        assert [item["id"] for item in console.requests("sure", "sample")] == sample
        console.label(also_drawn, True, "sample")
        console.label(also_drawn, False, "labelled")
        assert [item["id"] for item in console.requests("sure", "sample")] == [
            id_ for id_ in sample if id_ != also_drawn["id"]
        ]
        question = console.question("sure")
        assert (question["fair_labels"], question["picked_labels"]) == (1, 1)
        assert question["wrong_when_accepted"] == share(also_drawn["ours"] == "true", 1)

    cases = {case["id"]: case for case in Import(paths=[tmp_path / "db"]).cases()}
    fair, pick = cases[also_drawn["id"]], cases[f"{picked['id']}.picked"]
    assert (fair["labels"], fair.get("tags"), list(fair["opinions"])) == ({"sure": False}, None, ["sure"])
    assert (pick["labels"], pick["tags"]) == ({"sure": True}, [PICKED]) and picked["id"] not in cases
    overruled = cases[f"{picked['id']}.upstream"]
    assert overruled["tags"] == [OPINION] and "sure" in overruled["soft_labels"]


@pytest.mark.parametrize("callers_key", ["a caller's", None])
def test_recorded_content_needs_the_operators_key(local, tmp_path, callers_key):
    with serving(local, callers_key, record=tmp_path / "db") as url, httpx.Client(trust_env=False) as client:
        request_id = post(url, key=callers_key, state="private words").headers["x-request-id"]
        operators_key = (tmp_path / "db.key").read_text().strip()
        until(lambda: query(tmp_path / "db", "SELECT count(*) FROM summaries") == [(1,)])

        def call(key, route, json=None, **parameters):
            headers = {"authorization": f"Bearer {key}"}
            method = "POST" if json else "GET"
            return client.request(method, f"{url}/console/{route}", params=parameters, json=json, headers=headers)

        overview = call(callers_key, "overview")
        assert "private words" not in overview.text
        assert call("wrong", "overview").status_code == (401 if callers_key else 200)
        chosen = {"decider": overview.json()["decider"], "question": "sure"}
        for key, statuses in ((callers_key, [401] * 4), ("", [401] * 4), (operators_key, [200, 200, 200, 400])):
            replies = [
                call(key or "none", "requests", **chosen, view="all"),
                call(key or "none", "request", id=request_id, name="sure"),
                call(key or "none", "label", {"request_id": request_id, "labels": {"sure": True}, "view": "all"}),
                call(key or "none", "restore", chosen),
            ]
            assert [reply.status_code for reply in replies] == statuses
    with serving(local, record=tmp_path / "db"):
        assert (tmp_path / "db.key").read_text().strip() == operators_key
    with pytest.raises(TurnoutError, match="also an API key"):
        ServerOptions(keys=("same",), operator_key="same")


def test_a_try_goes_neither_upstream_nor_into_the_recording(local, tmp_path):
    with (
        scripted(200, answering()) as (upstream, sent),
        console_of(local, upstream=upstream, record=tmp_path / "db") as console,
    ):
        tried = console.post("/console/try", json=body("/v1/systemone")).json()["answers"]
        assert {each["name"]: each["answer"] for each in tried} == local.decide("the order", QUESTIONS)["answers"]
        assert console.get("/v1/stats").json()["questions"] == []
    assert not sent and not query(tmp_path / "db", "SELECT * FROM requests")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_earlier_releases_recording_opens_whole(local, tmp_path, version):
    path = Path(shutil.copy(STORED / f"recording-v{version}" / "recording.db", tmp_path))
    rows, cases = query(path, "SELECT * FROM requests"), list(Import(paths=[path]).cases())
    with console_of(local, record=path) as console:
        earlier = console.read("overview")["deciders"]
        overviews = [console.read("overview", decider=each["key"]) for each in earlier]
    assert sum(overview["savings"]["requests"] for overview in overviews) == len(rows)
    fair_labels = sum(question["fair_labels"] for overview in overviews for question in overview["questions"])
    assert [(fair_labels,)] == query(path, "SELECT count(*) FROM outcomes") != [(0,)]
    assert query(path, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    assert [row[: len(rows[0])] for row in query(path, "SELECT * FROM requests")] == rows
    assert list(Import(paths=[path]).cases()) == cases
    if version > 1:  # Its release recorded it in shadow mode and then in fallback mode, and imported it.
        cases_then = (STORED / f"recording-v{version}/cases.jsonl").read_text()
        for case in cases:  # Those releases left out the questions that had no label.
            case["questions"] = {name: case["questions"][name] for name in case.get("labels") or case["soft_labels"]}
        assert cases == [json.loads(line) for line in cases_then.splitlines()]


@pytest.mark.parametrize("seed", range(3))
def test_the_tallies_equal_a_plain_count_however_requests_change(tmp_path, monkeypatch, seed):
    rng, path, requests = random.Random(seed), tmp_path / "db", {}
    RecordingFile(path, max_bytes=1e9).close()
    asked = json.dumps({"state": "", "questions": SURE})

    def change_one(database):
        id_ = str(rng.randrange(300))
        if id_ not in requests:
            requests[id_] = {"decider": "a"}
            row = (id_, rng.uniform(0, 300_000), asked)
            database.execute("INSERT INTO requests (id, time, dialect, request, decider) VALUES (?,?,'',?,'a')", row)
        elif rng.random() < 0.3:
            requests[id_]["truth"] = rng.choice(["true", "false"])
            row = (id_, requests[id_]["truth"])
            database.execute("INSERT OR REPLACE INTO outcomes VALUES (?, 'sure', ?, 0, 'sample')", row)
        else:
            now = requests[id_]
            now.update(decider=rng.choice("ab"), accepted=rng.random() < 0.5, theirs=rng.random())
            ours = json.dumps({"sure": {"type": "noul", "noul": 0.9, "x_accept": now["accepted"]}})
            theirs = json.dumps({"sure": {"type": "noul", "noul": now["theirs"]}})
            row = (now["decider"], ours, theirs, id_)
            database.execute("UPDATE requests SET decider = ?, answers = ?, upstream_answers = ? WHERE id = ?", row)

    with closing(open_to_write(path, 1)) as database, closing(open_to_write(path, 1)) as replica:
        read_batch = counting._next_batch

        def read_and_be_overtaken(connection):
            batch = read_batch(connection)
            if connection is database:
                for _ in range(20):
                    change_one(replica)
                if rng.random() < 0.5:
                    counting.count_batch(replica)
            return batch

        monkeypatch.setattr(counting, "_next_batch", read_and_be_overtaken)
        for _ in range(40):
            counting.count_batch(database)
        counting.count_batch(replica)
        for decider in "ab":
            own = [request for request in requests.values() if request["decider"] == decider]
            accepted = [request for request in own if request.get("accepted")]
            counted = totals.question_totals(database, decider)["sure"]
            assert totals.request_totals(database, decider)["requests"] == counted.every["asked"] == len(own)
            assert counted.cleared == Counter(
                asked=len(accepted),
                compared=len(accepted),
                disagreed=sum(request["theirs"] < 0.5 for request in accepted),
                fair_labels=sum("truth" in request for request in accepted),
                wrong=sum(request.get("truth") == "false" for request in accepted),
            )
            hours = totals.history(database, decider, "sure", "hour")["points"]
            assert sum(point["cleared"] for point in hours) == len(accepted)


def test_callers_cannot_fill_the_console_with_names(local, tmp_path):
    with console_of(local, record=tmp_path / "db") as console:
        console.ask("the order", {f"name {number}": QUESTIONS["team"] for number in range(150)} | SURE)
        asked = {each["name"]: each["accepted"]["total"] for each in console.read("overview")["questions"]}
    assert (len(asked), asked[counting.OTHER_QUESTIONS], asked["sure"]) == (counting.MAX_TOPICS + 2, 50, 1)
