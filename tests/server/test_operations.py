"""Metrics, swapping a model, and draining."""

import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tiny
import torch
from dialects import QUESTIONS, answers, post, with_threshold
from prometheus_client.parser import text_string_to_metric_families
from running import banner, serving, started, until
from tickets import make_cases

from turnout.engine import Decider
from turnout.heads.errors import LoadError
from turnout.server.metrics import MAX_QUESTIONS
from turnout.training.calibrate import calibrate


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link


def test_metrics_have_bounded_labels_and_need_the_key(calibrated):
    with Decider(calibrated) as decider, serving(decider, "key") as url:
        client = httpx.Client(base_url=url, headers={"authorization": "Bearer key"}, trust_env=False)
        many = {f'"\n{n}': QUESTIONS["team"] for n in range(3 * MAX_QUESTIONS)}
        client.post("/v1/systemone", json={"model": "jev-latest", "state": "the order", "questions": many})
        post(url, key="key")
        families = text_string_to_metric_families(client.get("/metrics").text)
        assert [httpx.get(url + path, trust_env=False).status_code for path in ("/metrics", "/v1/stats")] == [401] * 2
    values = {(s.name.removeprefix("turnout_"), *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["requests_total", "typesafe", "local", "200"] == values["request_seconds_count", "typesafe"] == 2
    assert values["queue_seconds_count",] == values["batch_requests_count",] == values["batch_tokens_count",] == 2
    assert values["cache_hit_tokens_total",] > 0
    assert values["cache_hit_results_total",] == 1
    assert values["questions_accepted_total", "sure"] == 1
    assert sum(key[0] == "questions_answered_total" for key in values) == MAX_QUESTIONS + 2


def test_a_server_starts_without_the_libraries_that_only_other_work_needs():
    script = "import sys, turnout.cli.main, turnout.server.process; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in imported
    assert not {"aiohttp", "peft", "wordfreq", "xlsxwriter"}.intersection(imported)


def test_other_sites_cannot_use_a_server_that_has_no_key(decider):
    with serving(decider) as url:
        headers = {"origin": "https://example.com", "sec-fetch-site": "cross-site"}
        assert httpx.post(f"{url}/v1/systemone", headers=headers, trust_env=False).status_code == 401


def test_swapping_an_adapter_or_a_calibration_and_back_loses_no_request(dense, calibrated, tmp_path):
    folders = [
        calibrated,
        with_threshold(dense, tmp_path / "warmer", 3.0),
        tiny.save_adapter(tmp_path / "lora", dense, 1),
    ]
    expected = []
    for folder in folders:
        with Decider(folder, dtype="float32") as alone:
            expected.append(pytest.approx(alone.decide("late", QUESTIONS)["answers"]["sure"]["noul"], abs=1e-5))
    stop = threading.Event()
    with Decider(point(tmp_path / "live", folders[0]), dtype="float32") as decider, ThreadPoolExecutor(4) as pool:

        def ask():
            return decider.decide("late", QUESTIONS, "local")["answers"]["sure"]["noul"]

        def keep_asking():
            while not stop.wait(0.001):
                assert ask() in expected

        callers, engines = [pool.submit(keep_asking) for _ in range(4)], [weakref.ref(decider.engine)]
        try:
            for index in (1, 2, 0):
                point(tmp_path / "live", folders[index])
                decider.reload()
                assert ask() == expected[index]
                engines.append(weakref.ref(decider.engine))
                assert (engines[-1]() is engines[-2]()) == (index == 1)  # A calibration needs no new weights.
            point(tmp_path / "live", tmp_path)
            with pytest.raises(LoadError):
                decider.reload()
            assert ask() == expected[0]
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None] * 4
        gc.collect()
        assert [engine() for engine in engines[:-1]] == [None] * 3


def test_sighup_reloads_and_sigterm_drains(dense, calibrated, tmp_path):
    live = point(tmp_path / "live", dense)
    with started("serve", live, "--port", 0, "--max-batch-tokens", 32, stderr=subprocess.PIPE) as process:
        url = banner(process)[1]
        point(live, calibrated)
        process.send_signal(signal.SIGHUP)
        until(lambda: answers(post(url))["sure"].get("x_accept"))
        with ThreadPoolExecutor(4) as pool:
            slow = [pool.submit(post, url, state=tiny.words(3000, n)) for n in range(4)]
            until(lambda: "turnout_waiting_requests 4" in httpx.get(f"{url}/metrics", trust_env=False).text)
            process.terminate()
            assert [reply.result().status_code for reply in slow] == [200] * 4
        assert process.wait(60) == 0
        assert (
            f"request={slow[0].result().headers['x-request-id']} route=/v1/systemone status=200"
            in process.stderr.read()
        )


@pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="needs AVX-512 VNNI")
def test_thresholds_belong_to_a_quantisation(dense, tmp_path):
    calibrate(str(dense), make_cases(20), tmp_path / "fitted", 0.05, False, quantize="int8", device="cpu")
    for quantize in ("int8", "none"):
        with Decider(tmp_path / "fitted", quantize=quantize, device="cpu") as decider:
            assert decider.default.calibrator.applies == (quantize == "int8")
