"""Images on the wire: every vendor's client, the bounds on decoding, the upstream and the recording."""

import base64
import gzip
import json
import logging
import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path

import httpx
import openai
import openrouter
import pytest
import typesafe_sdk
from consoles import console_of, query
from dialects import GEMINI, PATHS, answers, body
from google import genai
from image_files import blank_png, data_url, in_base64, saved, sideways
from running import ENV, serving, until
from tiny_vision import picture
from upstreams import answering, scripted

from turnout.engine import Decider
from turnout.heads.errors import BadRequest, Overloaded
from turnout.heads.images import Asset
from turnout.heads.questions import Request, parse
from turnout.server.answering import images as decoding
from turnout.server.dialects import TypeSafeCall
from turnout.server.dialects.typesafe import SystemOneReply
from turnout.training.cases.truth import OPINION, read_labelled, truths
from turnout.training.importing.job import Import

TYPESAFE, OPENROUTER, OPENAI, GATEWAY, _ = PATHS
FILES = [saved(picture(seed, 64, 64)) for seed in range(2)]  # Of one size, so only their pixels tell them apart.
PNG = FILES[0]
ASSET = {"format": "png", "data_base64": in_base64(PNG)}
TEXT = "the order"
SURE = {"sure": {"type": "noul", "instructions": "refund"}}
WHERE = {"where": {"type": "box", "instructions": "the order"}}


@pytest.fixture(scope="module")
def seeing(vision_folder_of):
    with Decider(vision_folder_of("smolvlm"), dtype="float32") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def url(seeing):
    with serving(seeing, "key") as address:
        yield address


def directly(decider, state, questions=SURE, **images):
    return pytest.approx(decider.decide(state, questions, **images)["answers"]["sure"]["noul"], abs=1e-6)


@pytest.fixture(scope="module")
def expected(seeing):
    """For each of the files, after a line of text."""
    each = [directly(seeing, f"{TEXT}\nIMAGE", assets={"IMAGE": file}) for file in FILES]
    assert each[0].expected != each[1]
    return each


def send(url, path=TYPESAFE, headers=None, **content):
    headers = {"authorization": "Bearer key"} | (headers or {})
    return httpx.post(url + path, headers=headers, trust_env=False, timeout=60, **content)


def asking(state=TEXT, questions=SURE, **images):
    return {"model": "jev-latest", "state": state, "questions": questions} | images


def through_typesafe(url, file):
    state = f"{TEXT}\n{(image := typesafe_sdk.Image(file))}"
    client = typesafe_sdk.TypeSafeClient(base_url=url, api_key="key")  # It sends multipart, compressed with zstd.
    return client.system_one(state=state, questions=SURE, assets={str(image): image}).answers["sure"].noul


def through_openrouter(url, file):
    client = openrouter.OpenRouter(api_key="key", server_url=url)
    asked = asking(f"{TEXT}\nphoto", assets={"photo": {"format_": "png", "data_base64": in_base64(file)}})
    return client.alpha.decisions.create(**asked, server_url=url).answers["sure"].noul


def through_openai(url, file):
    parts = [{"type": "input_text", "text": TEXT}, {"type": "input_image", "image_url": data_url(file)}]
    asked = body(OPENAI, [{"role": "user", "content": parts}], ["sure"])
    return openai.OpenAI(base_url=f"{url}/v1", api_key="key").decisions.create(**asked).answers[0].probability


def through_gemini(url, file):
    blocks = [{"type": "text", "text": TEXT}, {"type": "image", "data": in_base64(file), "mime_type": "image/png"}]
    client = genai.Client(api_key="key", vertexai=False, http_options={"base_url": url})
    return client.decisions.create(**body(GEMINI, blocks, ["sure"])).answers["sure"].noul


def through_the_gateways_route(url, file):
    asked = body(GATEWAY, TEXT, ["sure"])
    part = {"type": "file", "mediaType": "image/png", "data": {"type": "data", "data": in_base64(file)}}
    return answers(send(url, GATEWAY, json=asked | {"stateParts": [*asked["stateParts"], part]}))["sure"]["probability"]


CLIENTS = [through_typesafe, through_openrouter, through_openai, through_gemini, through_the_gateways_route]


@pytest.mark.parametrize("client", CLIENTS)
def test_every_client_gets_the_answer_for_its_own_image(url, expected, client):
    assert [client(url, file) for file in FILES] == expected


@pytest.mark.node
def test_the_javascript_clients(url, expected):
    command = ["node", Path(__file__).parents[1] / "node/images.mjs", url, TEXT, in_base64(FILES[1])]
    run = subprocess.run(command, capture_output=True, text=True, env=ENV, timeout=120)
    assert run.returncode == 0, run.stderr
    clients = ["typesafe", "provider", "gateway", "provider, by name", "gateway, by name"]
    assert json.loads(run.stdout) == dict.fromkeys(clients, expected[1])


def test_a_box_through_the_clients_that_have_one_is_in_the_upright_photo(box_decider):
    upright = picture(2, 64, 96)
    ours = box_decider.decide("photo", WHERE, assets={"photo": upright})["answers"]["where"]
    file = sideways(upright)
    with serving(box_decider) as address:
        client = typesafe_sdk.TypeSafeClient(base_url=address, api_key="key")
        typesafes = client.system_one(state=typesafe_sdk.Image(file), questions=WHERE)
        asked = asking("photo", WHERE, assets={"photo": {"format_": "png", "data_base64": in_base64(file)}})
        client = openrouter.OpenRouter(api_key="key", server_url=address)
        openrouters = client.alpha.decisions.create(**asked, server_url=address)
    SystemOneReply.model_validate(typesafes.raw_http_response.json())
    for answer in (typesafes.answers["where"], openrouters.answers["where"]):
        assert answer.box.model_dump() == pytest.approx(ours["box"])
        assert answer.confidence == pytest.approx(ours["confidence"])


def test_the_list_of_images_in_each_form(url, seeing):
    for file in FILES:
        for form in (in_base64(file), data_url(file), {"url": data_url(file)}):
            reply = send(url, json=asking(images=[form]))
            assert answers(reply)["sure"]["noul"] == directly(seeing, TEXT, images=[file])


def test_openrouters_items_mix_with_assets_and_text_that_looks_like_a_reference_stays_text(url, seeing):
    item = {"type": "image_url", "image_url": {"url": data_url(FILES[1])}}
    reply = send(url, OPENROUTER, json=asking(["A", "<image:2>", item], assets={"A": ASSET}))
    assert answers(reply)["sure"]["noul"] == directly(seeing, ["A", "<image:2>", "B"], assets={"A": PNG, "B": FILES[1]})


def test_images_in_openais_instructions_and_tool_outputs(url, seeing):
    first, second = ({"type": "input_image", "image_url": data_url(file)} for file in FILES)
    question = {"type": "predicate", "name": "sure", "instructions": [{"type": "input_text", "text": "like"}, second]}
    items = [{"type": "function_call_output", "call_id": "c", "output": [first]}]
    reply = send(url, OPENAI, json={"model": "gpt-6-luna", "input": items, "questions": [question]})
    state, asked = [{"call_id": "c", "output": "A"}], {"sure": {"type": "noul", "instructions": "like\nB"}}
    assert answers(reply)["sure"]["probability"] == directly(seeing, state, asked, assets={"A": PNG, "B": FILES[1]})


def test_a_legend_keeps_the_callers_references(url):
    score = {"type": "score", "criteria": ["no", "like <mine>"]}
    reply = send(url, json=asking(questions={"q": score}, assets={"<mine>": ASSET}))
    assert answers(reply)["q"]["legend"] == {"0": "no", "1": "like <mine>"}


def multipart(*parts, end=b"--B--\r\n"):
    head = '--B\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    return b"".join(head.format(name).encode() + content + b"\r\n" for name, content in parts) + end


def test_multipart_bodies(url, expected):
    def post(content, path=TYPESAFE, content_type="multipart/form-data; boundary=B"):
        headers = {"content-type": content_type, "content-encoding": "gzip"}
        return send(url, path, headers, content=gzip.compress(content))

    request = ("request", json.dumps(asking(f"{TEXT}\nA", assets={"A": {"part": "p"}})).encode())
    assert answers(post(multipart(request, ("p", PNG))))["sure"]["noul"] == expected[0]
    for reply, words in (
        (post(multipart(request)), "no such part"),
        (post(multipart(("p", PNG))), "needs a part named `request`"),
        (post(multipart(request, ("p", PNG), ("q", PNG))), "No asset names the part 'q'"),
        (post(multipart(request, ("p", PNG), ("p", PNG))), "a name of its own"),
        (post(multipart(request, ("p", PNG), end=b"")), "closing boundary"),
        (post(b"--B\r\nno header\r\n\r\n"), "malformed"),
        (post(multipart(request), content_type="multipart/form-data"), "name its boundary"),
        (post(multipart(request), OPENAI), "takes no multipart"),
    ):
        assert (reply.status_code, words in reply.text) == (400, True), reply.text
    assert post(multipart(request, *((str(number), b"") for number in range(5000)))).status_code == 413
    shared = asking("A B C D", assets={reference: {"part": "p"} for reference in "ABCD"})
    reply = post(multipart(("request", json.dumps(shared).encode()), ("p", PNG + bytes(9 << 20))))
    assert (reply.status_code, "several name the same part" in reply.text) == (413, True)


def test_a_reference_that_ordinary_text_is_full_of_is_refused(url):
    reply = send(url, json=asking(["A" * 100] * 700, assets={"A": ASSET}))
    assert (reply.status_code, "references in more than 65,536 places" in reply.text) == (400, True)


def test_what_a_dialect_lacks_is_refused_and_never_ignored(url):
    for path in (OPENAI, GATEWAY, GEMINI):
        box = [WHERE["where"]] if path == OPENAI else WHERE
        for change, words in (({"questions": box}, "has no box questions"), ({"images": [ASSET]}, "no such field")):
            reply = send(url, path, json=body(path) | change)
            assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True)
    assert "Call the list `images`" in send(url, json=asking(files=[data_url(PNG)])).text


def test_no_link_is_fetched_and_no_bytes_are_repeated(url, caplog):
    damaged = in_base64(PNG[:200])
    with caplog.at_level(logging.DEBUG), scripted(200, PNG) as (elsewhere, _):
        linked = send(url, json=asking(images=[f"{elsewhere}/cat.png"]))
        refusals = [send(url, json=asking(images=[image])) for image in (damaged, damaged + "!", [damaged])]
    assert (linked.status_code, "never fetches a URL" in linked.text) == (400, True)
    assert [reply.status_code for reply in refusals] == [400] * 3
    assert not any(damaged[:12] in text for text in [caplog.text, *(reply.text for reply in refusals)])
    assert send(url, json=asking(images=[in_base64(blank_png(8000, 7000))])).status_code == 413


def test_a_model_that_cannot_see_says_so(decider):
    with serving(decider) as address:
        reply = send(address, json=asking(images=[ASSET]))
    assert (reply.status_code, "images are not supported" in reply.text) == (400, True)


class HeldRequests:
    """Stands where the decider would, and answers only when the test does."""

    def __init__(self):
        self.decoder, self.asked = decoding.ImageDecoder(), []

    def submit(self, *files):
        return self.decoder.submit(parse(Request, asking(images=list(files))), self._ask)

    def _ask(self, request):
        self.asked.append((request.images[0].decoded, pending := Future(), threading.current_thread()))
        return pending


@pytest.fixture
def held(monkeypatch):
    """There is room for one image."""
    monkeypatch.setattr(decoding, "MAX_HELD_PIXELS", 64 * 64)
    monkeypatch.setattr(decoding, "MAX_WAITING_REQUESTS", 4)
    requests = HeldRequests()
    yield requests
    requests.decoder.close()


def test_pixels_wait_their_turn_and_every_ending_frees_them(held):
    first = held.submit(PNG)
    until(lambda: held.asked)
    waiting = []
    with pytest.raises(Overloaded):
        while len(waiting) <= 4 + decoding.THREADS:
            waiting.append(held.submit(PNG))
    assert len(held.asked) == 1
    for abandoned in waiting[1:]:
        abandoned.cancel()
    held.asked[0][1].set_result("the answer")
    assert first.result(60) == "the answer"
    until(lambda: len(held.asked) == 2)
    waiting[0].cancel()
    until(held.asked[1][1].cancelled)
    assert isinstance(until_accepted(held, PNG[:200]).exception(60), BadRequest)
    until_accepted(held, FILES[1])
    until(lambda: len(held.asked) == 3)
    images, _, threads = zip(*held.asked, strict=True)
    assert images[0] is images[1] != images[2]  # The repeated file was decoded once.
    assert threading.current_thread() not in threads
    until_accepted(held, PNG)  # It would wait for ever, since the third is never answered.
    held.decoder.close()
    until(lambda: not any(thread.is_alive() for thread in threads))


def until_accepted(held, file):
    submitted = []

    def is_accepted():
        try:
            submitted.append(held.submit(file))
        except Overloaded:
            return False
        return True

    until(is_accepted)
    return submitted[0]


def boxed(left, confidence=0.5):
    edges = {"top": 0.0, "bottom": 1.0, "left": left, "right": left + 0.3}
    return {"type": "box", "box": edges, "confidence": confidence}


def test_a_decider_that_cannot_see_passes_every_clients_images_on(decider, url, expected):
    with serving(decider, upstream=url, upstream_key="key", upstream_mode="fallback") as front:
        assert [client(front, FILES[1]) for client in CLIENTS] == [expected[1]] * len(CLIENTS)


def sent_upstream(decider, asked, path=TYPESAFE, **options):
    options = {"upstream_mode": "fallback"} | options
    with (
        scripted(200, answering(where=boxed(0.1))) as (upstream, seen),
        serving(decider, upstream=upstream, **options) as front,
    ):
        reply = send(front, path, json=asked)
    return (json.loads(seen[0][1]), seen[0][0]) if seen else reply


def test_the_upstream_gets_images_in_the_form_that_it_reads(decider):
    listed, referred = asking(images=[data_url(PNG)]), asking("see A", assets={"A": ASSET})
    as_assets = asking(["<image:1>", TEXT], assets={"<image:1>": ASSET})
    sent, headers = sent_upstream(decider, listed)
    assert (sent, headers["typesafe-danger-zone-images"]) == (listed, "true")
    assert sent_upstream(decider, listed, upstream_images="assets")[0] == as_assets
    assert sent_upstream(decider, listed, OPENROUTER)[0] == as_assets
    assert sent_upstream(decider, referred, upstream_images="list")[0] == asking(
        "see [image 1]", images=[data_url(PNG)]
    )
    one_questions = asking(questions=SURE | {"where": {"type": "box", "instructions": "A"}}, assets={"A": ASSET})
    assert "every image to every question" in sent_upstream(decider, one_questions, upstream_images="list").text


def test_a_part_of_a_multipart_request_goes_upstream_with_only_its_own_images():
    questions = {name: {"type": "noul", "instructions": f"like {name.upper()}"} for name in "ab"}
    call = TypeSafeCall(asking(questions=questions, assets={"A": PNG, "B": FILES[1]}), {})
    assert call.body_for_upstream(["a"], "as-sent") == asking(questions={"a": questions["a"]}, assets={"A": ASSET})


def test_an_upstreams_box_is_never_taken_from_a_photo_on_its_side(decider, tmp_path):
    upright = picture(0, 30, 50)
    asked = asking("A", SURE | WHERE, assets={"A": {"format": "png", "data_base64": in_base64(sideways(upright))}})
    sent, _ = sent_upstream(decider, asked)
    assert sent["assets"]["A"]["format"] == "png"
    turned = base64.b64decode(sent["assets"]["A"]["data_base64"])
    assert b"eXIf" not in turned and Asset(turned).decode() == Asset(saved(upright)).decode()
    assert sent_upstream(decider, asked, upstream_mode="shadow", record=tmp_path / "db")[0] == asked
    [(opinions,)] = query(tmp_path / "db", "SELECT upstream_answers FROM requests")
    assert list(json.loads(opinions)) == ["sure"]


def test_recorded_images_are_stored_once_and_come_back_as_cases(decider, tmp_path):
    path, truth = tmp_path / "db", boxed(0.15)["box"]
    with (
        scripted(200, answering(where=boxed(0.1))) as (upstream, _),
        console_of(decider, upstream=upstream, record=path) as console,
    ):
        state = {"token": "A", "password": "hunter22"}
        bodies = [asking(state, SURE | WHERE, assets={"A": ASSET}, images=[in_base64(file)]) for file in FILES]
        ids = [console.post(TYPESAFE, json=each).headers["x-request-id"] for each in [*bodies, asking(images=["AAAA"])]]
        refusal = console.post("/v1/feedback", json={"request_id": ids[0], "labels": {"where": truth | {"top": 2}}})
        assert (refusal.status_code, "is not a box" in refusal.text) == (400, True)
        console.post("/v1/feedback", json={"request_id": ids[0], "labels": {"where": truth}}).raise_for_status()
        shown = console.read("request", id=ids[1], name="where")
        assert console.get(
            "/console/images", params={"id": ids[1], "name": "where"}, headers={"authorization": ""}
        ).is_error
        originals = console.read("images", id=ids[1], name="where")
    assert sorted(data for (data,) in query(path, "SELECT data FROM images")) == sorted(FILES)
    assert query(path, "SELECT * FROM lost") == [("unreadable", 1)]
    assert [each["reference"] for each in shown["pictures"]] == [None, "A"]
    assert [each["url"] for each in originals] == [data_url(FILES[1]), data_url(PNG)]

    summary = Import(paths=[path]).write(tmp_path / "cases.jsonl")
    assert "The upstream was right on 1 of the 1 question" in "\n".join(summary)
    assert len(list((tmp_path / "cases.images").iterdir())) == 2
    of_truth, _, of_opinions = cases = read_labelled([tmp_path / "cases.jsonl"])
    seen = [[each.image.data for each in case.read_images()] for case in cases]
    assert seen == [[PNG, PNG], [PNG, PNG], [FILES[1], PNG]]
    assert of_truth.state == {"token": "A", "password": "[secret]"}
    assert (of_truth.labels, of_truth.opinions) == ({"where": truth}, {"where": boxed(0.1)["box"]})
    assert (of_opinions.tags, of_opinions.labels) == ([OPINION], {"where": boxed(0.1)["box"]})
    assert truths(of_opinions).keys() == {"sure", "where"}


def test_a_recorded_photo_keeps_its_pixels_and_not_where_it_was_taken(seeing, tmp_path):
    sent = sideways(picture(0, 40, 64), "JPEG", xmp=b"<x place='Harbour Road'/>")
    with console_of(seeing, record=tmp_path / "db") as console:
        console.post(TYPESAFE, json=asking(images=[in_base64(sent)])).raise_for_status()
    [(media_type, stored)] = query(tmp_path / "db", "SELECT media_type, data FROM images")
    assert (media_type, Asset(stored).decode()) == ("image/jpeg", Asset(sent).decode())
    assert not any(b"Harbour" in file.read_bytes() for file in tmp_path.iterdir())


def test_two_boxes_agree_if_they_overlap_by_half(box_decider, tmp_path):
    ours = box_decider.decide("", WHERE, images=[PNG])["answers"]["where"]["box"]

    def narrowed(overlap):
        return ours | {"right": ours["left"] + overlap * (ours["right"] - ours["left"])}

    theirs, path = iter([0.51, 0.9, 0.49]), tmp_path / "db"
    with (
        scripted(200, lambda _: {"answers": {"where": {"type": "box", "box": narrowed(next(theirs))}}}) as (
            upstream,
            _,
        ),
        console_of(box_decider, upstream=upstream, record=path) as console,
    ):
        asked = asking("", WHERE, images=[ASSET])
        ids = [console.post(TYPESAFE, json=asked).headers["x-request-id"] for _ in range(3)]
        until(lambda: query(path, "SELECT count(answers) FROM requests") == [(3,)])
        for request_id, overlap in zip(ids, [0.6, 0.4, 0.7], strict=True):
            console.label({"id": request_id, "name": "where"}, narrowed(overlap), "sample")
        assert [item["id"] for item in console.requests("where", "disagreed")] == ids[2:]
        assert 'agreed_total{question="where"} 2.0' in console.get("/metrics").text
    tallies = "SELECT sum(compared), sum(disagreed), sum(fair_labels), sum(wrong) FROM question_tallies"
    assert query(path, f"{tallies} WHERE period_s = 60") == [(3, 1, 3, 1)]
    assert query(path, "SELECT theirs_near_truth FROM verdicts ORDER BY position") == [(1,), (0,), (1,)]


def test_images_count_towards_the_size_of_a_recording(seeing, tmp_path):
    path, max_bytes = tmp_path / "db", 500_000
    files = [saved(picture(seed, 150, 150)) for seed in range(10)]
    with console_of(seeing, record=path, record_gib=max_bytes / 2**30) as console:
        for file in [*files, files[0]]:
            console.post(TYPESAFE, json=asking(images=[in_base64(file)])).raise_for_status()
    [(stored, recorded)] = query(path, "SELECT (SELECT count(*) FROM images), count(*) FROM requests")
    assert 0 < stored < len(files) and recorded == stored + 1  # The repeated image needs no more room.
    assert path.stat().st_size <= max_bytes
