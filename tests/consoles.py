"""Calling the console's routes as its page does."""

import sqlite3
from contextlib import closing, contextmanager

import httpx
from running import serving, until

OPERATOR_KEY = "the operator's"


class Console(httpx.Client):
    def __init__(self, url, recording):
        super().__init__(base_url=url, headers={"authorization": f"Bearer {OPERATOR_KEY}"}, trust_env=False)
        self.url, self.recording = url, recording

    def read(self, route, **parameters):
        """Once all that was recorded so far has been counted."""
        if self.recording:
            self.post("/v1/feedback", json={"request_id": "waits for the queue", "labels": {"q": 1}})
            until(lambda: query(self.recording, "SELECT count(*) FROM uncounted") == [(0,)])
        return self.get(f"/console/{route}", params=parameters).raise_for_status().json()

    def question(self, name, **parameters):
        return next(each for each in self.read("overview", **parameters)["questions"] if each["name"] == name)

    def requests(self, question, view):
        """All the pages."""
        chosen = {"decider": self.read("overview")["decider"], "question": question, "view": view}
        pages = [self.read("requests", **chosen)]
        while pages[-1]["next"] is not None:
            pages.append(self.read("requests", **chosen, before=pages[-1]["next"]))
        return [item for page in pages for item in page["items"]]

    def label(self, item, label, view):
        body = {"request_id": item["id"], "labels": {item["name"]: label}, "view": view}
        self.post("/console/label", json=body).raise_for_status()

    def ask(self, state, questions):
        body = {"model": "jev-latest", "state": state, "questions": questions}
        return self.post("/v1/systemone", json=body).raise_for_status().json()["answers"]


@contextmanager
def console_of(decider, **options):
    with serving(decider, operator_key=OPERATOR_KEY, **options) as url, Console(url, options.get("record")) as console:
        yield console


def query(path, sql):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def upstream_against(decider):
    """Content for `scripted`. It gives our own answers, but the opposite noul where the state says "new intent"."""

    def reply(asked):
        answers = decider.decide(asked["state"], asked["questions"])["answers"]
        for answer in answers.values():
            answer.pop("x_accept", None)
            if "new intent" in str(asked["state"]) and answer["type"] == "noul":
                answer["noul"] = 1 - answer["noul"]
        return {"model": "jev", "answers": answers, "usage": {"input_tokens": 100}}

    return reply
