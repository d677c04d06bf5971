"""The reports of `turnout eval` and `turnout train`."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import tiny
from running import serving, turnout
from tickets import QUESTIONS, make_cases, recipe, write

from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.training.judging.predictions import predict
from turnout.training.judging.remote import Remote
from turnout.training.judging.report import as_html, as_lines
from turnout.training.train import train


def test_eval_puts_a_folder_and_a_url_side_by_side(trained, decider, tmp_path):
    questions = QUESTIONS | {"<script>\x1b[2J": QUESTIONS["team"]}
    cases = [
        parse(Case, c.model_dump() | {"questions": questions, "labels": c.labels | {"<script>\x1b[2J": None}})
        for c in make_cases(40, seed=3)
    ]
    cases[0] = cases[0].model_copy(update={"state": "7" * 40_000})
    cases[1] = cases[1].model_copy(update={"state": "order " * 300 + cases[1].state, "tags": ["post_error"]})
    outputs = [
        "--json",
        tmp_path / "r.json",
        "--html",
        tmp_path / "r.html",
        "--cases",
        write(tmp_path / "c.jsonl", cases),
    ]
    with serving(decider, "s3cret") as url:
        run = turnout("eval", trained, url, "--key", f"{url}=KEY", *outputs, env={"KEY": "s3cret"})
        assert "replied 401" in turnout("eval", url, *outputs).stderr
    local, remote = json.loads((tmp_path / "r.json").read_text())
    assert local["slices"]["question team"]["accuracy"] > 0.9 > remote["slices"]["question team"]["accuracy"]
    assert local["refused"] == remote["refused"] == 1
    assert local["flips"] is None and remote["flips"] > 0 and remote["score_flips"] > 0
    assert {"question team, after an error", "states of 1,000 to 4,000 characters"} < local["slices"].keys()
    assert f"{url} did not beat the majority baseline on question team" in run.stdout
    page = (tmp_path / "r.html").read_text()
    assert "<svg" in page and "<script" not in page and "\x1b" not in run.stdout and "s3cret" not in page + run.stdout


def test_a_dropped_connection_does_not_end_a_remote_evaluation():
    class Flaky(BaseHTTPRequestHandler):
        calls = itertools.count()

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            if next(self.calls) != 2:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b'{"answers": {"billing": {"type": "noul", "noul": 0.9}}}')

    with HTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cases = make_cases(5, questions={"billing": QUESTIONS["billing"]})
        predictions, refusals = predict(Remote(f"http://127.0.0.1:{server.server_port}"), cases)
        server.shutdown()
    assert len(predictions) == 5 and not refusals


def test_two_tables_with_one_question_name_are_reported_apart(dense, tmp_path, short_head_fits):
    moods = {"team": QUESTIONS["team"] | {"criteria": {"calm": None, "cross": None}}}
    other = [
        parse(
            Case, {"id": n, "state": tiny.words(6, n), "questions": moods, "labels": {"team": ["calm", "cross"][n % 2]}}
        )
        for n in range(150)
    ]
    result = train(
        make_cases(700, questions={"team": QUESTIONS["team"]}) + other, tmp_path / "out", recipe(dense, frozen=True)
    )
    slices = result["slices"]
    assert slices["question team (billing, sales, shipping)"]["accepted"] > 0.8
    assert slices["question team (calm, cross)"]["accepted"] == 0


def test_a_collapsed_run_says_that_it_did_not_beat_the_baseline(dense, tmp_path):
    cases = [
        parse(
            Case,
            {"id": n, "state": tiny.words(6, n), "questions": {"q": QUESTIONS["billing"]}, "labels": {"q": n % 10 > 0}},
        )
        for n in range(60)
    ]
    result = train(cases, tmp_path / "out", recipe(dense, head="labels", epochs=1))
    assert "did not beat the majority baseline" in "".join(as_lines([result]))
    assert "did not beat the majority baseline" in as_html([result])
