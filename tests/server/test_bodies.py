"""Large and absurd bodies: each is refused for little work, and the largest honest ones are still read."""

import gc
import gzip
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
from dialects import PATHS, body
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from pydantic_core import to_json
from running import serving, until

from turnout.heads.errors import BadRequest
from turnout.heads.formats.format import MAX_REQUEST_TOKENS
from turnout.server.dialects import ROUTES
from turnout.server.exchange import Exchange
from turnout.server.intake import body as bodies
from turnout.server.intake.compression import MAX_FRAMES, decompress, zstd
from turnout.server.recording.feedback import Feedback

TYPESAFE, _, OPENAI, GATEWAY, _ = PATHS
PACKERS = {"gzip": gzip.compress, "zstd": zstd.compress}


@pytest.fixture(scope="module")
def client(decider):
    with serving(decider) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as opened:
        yield opened


@pytest.fixture
def traced():
    """Python's allocations, with the collector off, so that nothing is freed by luck."""
    gc.disable()
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()
    gc.enable()


JSON = st.recursive(
    st.none() | st.integers() | st.text('\\" ,[é\n', max_size=9),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('\\"a', max_size=3), inner, max_size=3),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(value=JSON, slice_bytes=st.integers(1, 12), indent=st.sampled_from([None, 1, "\t"]))
def test_the_structure_is_measured_as_a_parser_would_wherever_the_slices_fall(value, slice_bytes, indent):
    def size(part):
        if isinstance(part, dict):
            return size(list(part.values())) + len('"":') * len(part)
        if isinstance(part, list):
            return len("[]") + sum(map(size, part)) + max(len(part) - 1, 0)
        return len('""' if isinstance(part, str) else json.dumps(part))

    text = json.dumps(value, indent=indent, ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "SLICE_BYTES", slice_bytes)
        assert bodies.structure_exceeds(text, size(value) - 1)
        assert not bodies.structure_exceeds(text, size(value))


@pytest.mark.parametrize("path", [*PATHS, "/v1/feedback"])
@pytest.mark.parametrize("item", [b"0,", b"[],", b'"",', b'{"a":null},', b"9" * 4000 + b","], ids=len)
def test_a_huge_array_is_refused_unparsed(client, path, item):
    content = b'{"state":[' + item * ((2 << 20) // len(item)) + b"not even JSON"
    for encoding, sent in (("identity", content), ("zstd", zstd.compress(content))):
        reply = client.post(path, content=sent, headers={"content-encoding": encoding})
        assert (reply.status_code, "max_tokens_exceeded: The body holds too many values" in reply.text) == (400, True)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("state", ['"' + "a " * 5_000_000 + '"', "[" + "0," * 5_000_000 + "0]"], ids=["text", "array"])
def test_a_refused_body_is_not_copied_many_times_and_is_not_kept(client, path, state, traced):
    packed = zstd.compress(to_json(body(path, "STATE")).replace(b'"STATE"', state.encode()))
    tracemalloc.reset_peak()
    reply = client.post(path, content=packed, headers={"content-encoding": "zstd"})
    assert (reply.status_code, "max_tokens_exceeded" in reply.text) == (400, True)
    assert traced()[1] < 4 * len(state)
    until(lambda: traced()[0] < len(state) / 2)


def test_many_large_bodies_at_once_take_the_memory_of_one(client, traced):
    size = 10_000_000
    packed = zstd.compress(to_json(body(TYPESAFE, "a" * size)))
    tracemalloc.reset_peak()
    with ThreadPoolExecutor(8) as pool:
        send = partial(client.post, content=packed, headers={"content-encoding": "zstd"})
        assert {reply.status_code for reply in pool.map(send, [TYPESAFE] * 16)} == {400}
    assert traced()[1] < 4 * size


def many_bad_items():
    listed, named = [0] * 1000, {str(n): 0 for n in range(1000)}
    yield TYPESAFE, {"questions": named}
    for kind, criteria in (("noul", named), ("choice", named), ("score", listed)):
        yield TYPESAFE, {"questions": {"q": {"type": kind, "criteria": criteria}}}
    yield OPENAI, {"questions": listed}
    yield OPENAI, {"input": listed}
    yield OPENAI, {"questions": [{"type": "predicate", "instructions": listed}]}
    for kind, field in (("choice", "choices"), ("score", "levels")):
        yield OPENAI, {"questions": [{"type": kind, "instructions": "x", field: listed}]}
    yield GATEWAY, {"questions": named}
    yield GATEWAY, {"stateParts": listed}
    yield "/v1/feedback", {"request_id": "x", "labels": {name: [] for name in named}}


@pytest.mark.parametrize(("path", "change"), list(many_bad_items()))
def test_validation_stops_at_the_first_bad_item(client, path, change):
    with pytest.raises(ValidationError) as refused:
        (ROUTES[path].schema if path in ROUTES else Feedback).model_validate(body(path) | change)
    assert refused.value.error_count() <= 4  # One for each type that the item could have had.
    assert client.post(path, json=body(path) | change).status_code in (400, 422)


@pytest.mark.parametrize("path", [TYPESAFE, GATEWAY])
@pytest.mark.parametrize(
    "question", [0, {"type": "box"}, {"type": "choice", "criteria": dict.fromkeys(map(str, range(300)))}]
)
def test_a_refusal_does_not_repeat_a_huge_name(client, path, question):
    reply = client.post(path, json=body(path) | {"questions": {"n" * 1_000_000: question}})
    assert reply.status_code in (400, 422)
    assert len(reply.content) < 2000


def test_the_wordiest_requests_within_the_token_limit_are_read():
    """Every option, part or question costs at least two tokens, and every number one."""
    count = MAX_REQUEST_TOKENS // 2
    options = [{"value": str(n), "description": None} for n in range(4096)]
    choices = [{"type": "choice", "name": None, "instructions": "", "choices": options}] * (count // 4096)
    messages = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}] * count}]
    questions = {str(n): {"type": "noul", "instructions": "a", "criteria": None} for n in range(count)}
    for path, change in (
        (OPENAI, {"questions": choices}),
        (OPENAI, {"input": messages}),
        (GATEWAY, {"stateParts": [{"type": "text", "text": "a"}] * count}),
        (TYPESAFE, {"questions": questions}),
        (TYPESAFE, {"state": [False] * MAX_REQUEST_TOKENS}),
    ):
        assert Exchange(path, ROUTES[path], {}, raw=to_json(body(path) | change, indent=8)).parse().request


@pytest.mark.parametrize("path", PATHS)
def test_text_that_no_model_reads_counts_only_towards_the_size_of_the_body(client, path):
    padded = body(path) | {"trace": json.dumps([{"a": "\\"}] * 700_000)}
    assert client.post(path, json=padded).json()["answers"] == client.post(path, json=body(path)).json()["answers"]


@pytest.mark.parametrize("encoding", PACKERS)
def test_frames_are_joined_up_to_the_limits(encoding):
    pack, rng = PACKERS[encoding], random.Random(0)
    for _ in range(20):
        parts = [rng.choice([rng.randbytes, bytes])(rng.choice([0, 1, 70_000, 200_000])) for _ in range(3)]
        whole, packed = b"".join(parts), b"".join(map(pack, parts))
        assert decompress(packed, encoding, len(whole)) == whole
        limit = rng.randrange(len(whole) + 1)
        assert decompress(packed, encoding, limit) == whole[: limit + 1]
        for damaged in (packed[:-1], packed + bytes(100)):
            with pytest.raises(BadRequest, match=f"not valid {encoding}"):
                decompress(damaged, encoding, len(whole))
    assert decompress(pack(b"a") * MAX_FRAMES, encoding, MAX_FRAMES) == b"a" * MAX_FRAMES
    with pytest.raises(BadRequest, match="in one piece"):
        decompress(pack(b"") * (MAX_FRAMES + 1), encoding, 1)
