"""The HTTP API, over real sockets and with the real clients."""

import gzip
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tiny
from faults import paused, poison_with_huge_allocation, poison_with_nan
from hypothesis import given, settings
from hypothesis import strategies as st
from running import BIN, ENV, serving, until
from typesafe_sdk import TypeSafeClient

from turnout.engine import Decider
from turnout.server.dialects import typesafe
from turnout.server.intake.body import MAX_BODY_BYTES
from turnout.server.intake.compression import zstd

GOOD = typesafe.EXAMPLE


@pytest.fixture(scope="module")
def url(decider):
    with serving(decider) as address:
        yield address


@pytest.fixture(scope="module")
def post(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield lambda body, **headers: client.post(
            "/v1/systemone",
            content=json.dumps(body) if isinstance(body, dict) else body,
            headers={name.replace("_", "-"): value for name, value in headers.items()},
        )


def ask(url, state):
    return httpx.post(f"{url}/v1/systemone", json=GOOD | {"state": state}, trust_env=False, timeout=60)


@pytest.mark.parametrize("key", [None, "s3cret"])
def test_jevcompat_passes_every_must_and_should(decider, tmp_path, key):
    with serving(decider, key) as address:
        command = [BIN / "jevcompat", "test", address, "--json", tmp_path / "report.json"]
        keyed = ["--key-env", "KEY"] if key else []
        run = subprocess.run([*command, *keyed], capture_output=True, text=True, env=ENV | {"KEY": key or ""})
    assert run.returncode == 0, run.stdout
    assert ("MUST 32/32" in run.stdout) and (f"SHOULD {'15/15' if key else '13/13'}" in run.stdout), run.stdout


def test_the_official_sdk_works_with_a_body_that_it_compresses(url, decider):
    state = tiny.words(400)
    with TypeSafeClient(api_key="unused", base_url=url) as client:
        reply = client.system_one(state=state, questions=GOOD["questions"])
        assert "jev-latest" in [model.name for model in client.models.list().models]
    assert reply.request_id
    assert reply.model == "tiny-dense"
    assert reply.answers["refund"].noul == decider.decide(state, GOOD["questions"])["answers"]["refund"]["noul"]


def test_replies_match_the_openapi_document(url, post):
    rated = {"type": "score", "criteria": ["low", {"a": [1]}]}
    reply = post(GOOD | {"questions": GOOD["questions"] | {"rate": rated}}).json()
    assert typesafe.SystemOneReply.model_validate(reply).model_dump(exclude_unset=True) == reply
    document = httpx.get(f"{url}/openapi.json").json()
    body = document["paths"]["/v1/systemone"]["post"]["requestBody"]["content"]["application/json"]
    assert set(body["schema"]["required"]) == {"model", "state", "questions"}
    assert {"Noul", "Choice", "Score"} < set(document["components"]["schemas"])
    assert httpx.get(f"{url}/docs").status_code == 200


@pytest.mark.parametrize(
    ("name", "pack"), [("gzip", gzip.compress), ("x-gzip", gzip.compress), ("ZSTD", zstd.compress)]
)
def test_compressed_bodies(post, name, pack):
    packed = pack(json.dumps(GOOD).encode())
    assert post(packed, content_encoding=name).json() == post(GOOD).json()
    assert post(packed[:-9], content_encoding=name).status_code == 400
    assert post(b"not packed", content_encoding=name).status_code == 400
    assert post(pack(b" " * (MAX_BODY_BYTES + 1)), content_encoding=name).status_code == 413


@pytest.mark.parametrize(
    "name", ["jev-preview", "jev-1.14.0", "typesafe/jev-1.13", "~typesafe/jev-latest", "tiny-dense"]
)
def test_hosted_names_mean_the_default(post, name):
    assert post(GOOD | {"model": name}).json()["model"] == "tiny-dense"


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def asking(**question):
    return GOOD | {"questions": {"q": question}}


REFUSALS = {
    "unknown model": (GOOD | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, 400, "one of: tiny-dense"),
    "images": (GOOD | {"images": ["R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"]}, 400, "not supported"),
    "box": (asking(type="box", instructions="Where?"), 400, "questions.q: box"),
    "too long": (GOOD | {"state": "7" * 40_000}, 400, "max_tokens_exceeded: state and questions.refund"),
    "far too long": (GOOD | {"state": "7 " * 15_000_000}, 400, "max_tokens_exceeded"),
    "too many questions": (GOOD | {"questions": dict.fromkeys(range(9000), GOOD["questions"]["team"])}, 400, "65,536"),
    "nesting": (GOOD | {"state": nested(64)}, 400, "64 levels"),
    "deep nesting": (b"[" * 100_000, 400, "64 levels"),
    "nan": (GOOD | {"state": [float("nan")]}, 400, "finite"),
    "overflow": (json.dumps(GOOD | {"state": [1.5]}).replace("1.5", "1e999").encode(), 400, "finite"),
    "not utf-8": (b'{"state": "\xff"}', 400, "UTF-8"),
    "byte order mark": (b"\xef\xbb\xbf{}", 400, "byte order mark"),
    "too large": (b" " * (MAX_BODY_BYTES + 1), 413, "33,554,432"),
    "empty": (b"", 422, "not JSON"),
    "surrogate": (GOOD | {"state": "\ud800"}, 422, "not JSON"),
    "array": (b"[]", 422, '["body"]'),
    "number state": (
        GOOD | {"state": 5},
        422,
        '"state"],"msg":"Input should be a string, an object or an array (got 5)',
    ),
    "no model": ({"state": "x", "questions": GOOD["questions"]}, 422, '["body","model"]'),
    "empty id": (GOOD | {"questions": {"": GOOD["questions"]["team"]}}, 422, "at least 1 character"),
    "empty noul": (asking(type="noul", criteria={"true": None}), 422, "needs instructions"),
    "noul sides": (asking(type="noul", criteria={"yes": "x"}), 422, "'true' or 'false'"),
    "levels": (asking(type="score", criteria=["x"] * 11), 422, "at most 10, not 11"),
    "options": (asking(type="choice", criteria=dict.fromkeys(range(256))), 422, '"questions","q","criteria"]'),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_input_gets_a_4xx_that_names_the_cause(post, name):
    body, status, words = REFUSALS[name]
    response = post(body)
    assert (response.status_code, words in response.text) == (status, True), response.text
    assert len(response.text) < 2000
    assert response.headers["x-typesafe-request-id"]
    typesafe.ErrorReply.model_validate(response.json())


def test_the_edges_of_the_transport(post):
    assert post(GOOD | {"state": nested(63)}).status_code == 200
    assert post(GOOD, content_encoding="br").status_code == 415
    assert "multipart body" in post(b"--x--", content_type="multipart/form-data; boundary=x").text
    assert post(b" " * (1 << 20) for _ in range(33)).status_code == 413
    big, bigger = (post(GOOD | {"state": [10**30 + n]}).json() for n in range(2))
    assert big["answers"] != bigger["answers"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["true", "false", ""]), inner),
    max_leaves=5,
)
QUESTION = st.fixed_dictionaries(
    {"type": st.sampled_from(["noul", "choice", "score"]) | JSON}, optional={"instructions": JSON, "criteria": JSON}
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(state=JSON, question=QUESTION | JSON)
def test_no_body_gets_a_5xx(post, state, question):
    assert post(GOOD | {"state": state, "questions": {"q": question}}).status_code in (200, 400, 422)


def test_the_key_guards_everything_but_health(decider):
    with serving(decider, "s3cret") as address:
        for header, status in [
            (b"Bearer s3cret", 200),
            (b"bearer s3cret", 200),
            (b"s3cret", 401),
            (b"Bearer \xe9", 401),
        ]:
            assert httpx.get(f"{address}/v1/models", headers={"authorization": header}).status_code == status
        assert ask(address, "x").status_code == 401
        assert httpx.get(f"{address}/health").status_code == 200


def test_a_full_queue_gives_529_and_a_caller_who_leaves_frees_a_place(dense):
    with Decider(dense, max_queue=2) as decider, serving(decider) as address:
        body, before = json.dumps(GOOD).encode(), decider.engine.statistics().tokens
        with paused(decider.engine) as first:
            with socket.create_connection(("127.0.0.1", httpx.URL(address).port)) as caller:
                caller.sendall(
                    b"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s"
                    % (len(body), body)
                )
                until(lambda: decider.engine.statistics().unanswered == 2)
                refused = ask(address, "x")
                assert (refused.status_code, refused.headers["retry-after"]) == (529, "1")
                assert httpx.get(f"{address}/health").status_code == 200
            until(lambda: decider.engine.statistics().unanswered == 1)
        first.result()
        decider.close()
        assert decider.engine.statistics().tokens == before + 1
        assert httpx.get(f"{address}/health").status_code == ask(address, "x").status_code == 503


@pytest.mark.parametrize(("hook", "status"), [(poison_with_nan, 500), (poison_with_huge_allocation, 413)])
def test_one_failing_request_leaves_the_others_alone(url, decider, hook, status):
    (token,) = decider.default.format.vocabulary.text("~")
    embeddings = decider.engine.backbone.model.get_input_embeddings()
    with embeddings.register_forward_hook(hook(token)), ThreadPoolExecutor(5) as pool:
        replies = pool.map(lambda state: ask(url, f"{state} {status}"), ["a", "b", "~", "c", "d"])
        assert [reply.status_code for reply in replies] == [200, 200, status, 200, 200]
