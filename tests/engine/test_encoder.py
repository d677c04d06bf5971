"""The encoder engine, against stock transformers on one sequence at a time."""

import os
import random
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import tiny_encoders
import torch
from peft import PeftModel

from turnout.engine import Decider
from turnout.engine.encoder import attention, fused, int8, int8_graph
from turnout.engine.encoder.batch import CPU_GROUP_COST_ROWS, lay_out
from turnout.engine.encoder.setup import start_encoder
from turnout.engine.interface import Health, Variant
from turnout.engine.settings import Settings
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import locate
from turnout.heads.errors import LoadError, NotFinite, Overloaded, TurnoutError
from turnout.heads.segments import Segment

FUSED = ["bert", "roberta", "xlm-roberta", "camembert", "mpnet", "distilbert", "modernbert"]
CPU = torch.device("cpu")
BASE = Variant()


def start(folder, variants=None, device=CPU, dtype=torch.float32, **settings):
    base = BaseCheckpoint.stock(locate(folder))
    return closing(start_encoder(base, variants or {BASE: None}, device, dtype, Settings(**settings)))


def vectors(engine, segments, variant=BASE):
    return engine.submit(variant, segments, list).result(30)


def assert_plain(found, stock, segments, tolerance=1e-4):
    with torch.no_grad():
        for own, segment in zip(found, segments, strict=True):
            torch.testing.assert_close(own, tiny_encoders.plain_vectors(stock, segment), atol=tolerance, rtol=0)


def hold(engine):
    """Keeps the engine's thread busy until the event that it returns is set."""
    entered, release = threading.Event(), threading.Event()
    engine.submit(BASE, [], lambda _: (entered.set(), release.wait(30)))
    assert entered.wait(30)
    return release


def whole(*tokens):
    return Segment(tokens, None, [(0, len(tokens))])


@pytest.mark.parametrize("kind", [*FUSED, "albert", "convbert"])
def test_mixed_lengths_give_the_stock_vectors(encoder_of, kind, device, monkeypatch):
    monkeypatch.setattr(attention, "LOCAL_TILE_ROWS", 16)
    segments = tiny_encoders.random_segments(random.Random(0), 24)
    with start(encoder_of(kind), device=device, max_batch_tokens=200) as engine:
        assert engine.facts["kernels"] == ("fused layers" if kind in FUSED else "stock layers")
        assert_plain(vectors(engine, segments), tiny_encoders.stock(encoder_of(kind)), segments)
        assert engine.statistics().passes > 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["mpnet", "modernbert"])
def test_narrow_types_stay_close(encoder_of, kind, dtype, device):
    segments = tiny_encoders.random_segments(random.Random(1), 8)
    with start(encoder_of(kind), device=device, dtype=dtype) as engine:
        assert engine.facts["kernels"] == "fused layers"
        assert_plain(vectors(engine, segments), tiny_encoders.stock(encoder_of(kind)), segments, tolerance=0.15)


@pytest.mark.parametrize("kind", ["bert", "modernbert", "electra"])
def test_a_depth_gives_the_model_cut_short(encoder_of, kind):
    segments = tiny_encoders.random_segments(random.Random(2), 6)
    shallow = Variant(depth=1)
    with start(encoder_of(kind), {BASE: None, shallow: None}) as engine:
        assert_plain(vectors(engine, segments, shallow), tiny_encoders.stock(encoder_of(kind), depth=1), segments)
        assert_plain(vectors(engine, segments), tiny_encoders.stock(encoder_of(kind)), segments)
    with pytest.raises(LoadError, match="runs 9 layers"):
        start(encoder_of(kind), {Variant(depth=9): None})


@pytest.mark.parametrize(
    ("kind", "second", "kernels"),
    [
        ("bert", {"target_modules": ["query", "value"], "r": 2, "lora_alpha": 16}, "fused layers"),
        ("modernbert", {"target_modules": ["Wi"]}, "fused layers"),
        ("bert", {"use_dora": True}, "stock layers"),
    ],
)
def test_adapters_share_a_base_or_are_merged(encoder_of, kind, second, kernels, tmp_path):
    base, segments = encoder_of(kind), tiny_encoders.random_segments(random.Random(3), 5)
    folders = {
        Variant("one"): tiny_encoders.save_adapter(tmp_path / "one", base, 1),
        Variant("two"): tiny_encoders.save_adapter(tmp_path / "two", base, 2, **second),
    }
    stocks = {variant: PeftModel.from_pretrained(tiny_encoders.stock(base), path) for variant, path in folders.items()}
    stocks[BASE] = tiny_encoders.stock(base)
    with start(base, {BASE: None, **folders}) as engine:
        assert engine.facts["kernels"] == kernels
        jobs = {variant: engine.submit(variant, segments, list) for variant in stocks}
        for variant, job in jobs.items():
            assert_plain(job.result(30), stocks[variant], segments)
    two = Variant("two")
    with start(base, {two: folders[two]}) as engine:
        assert engine.facts["kernels"] == "fused layers"
        assert_plain(vectors(engine, segments, two), stocks[two], segments)


@pytest.mark.parametrize("kind", ["bert", "roberta", "mpnet", "distilbert"])
def test_int8_stays_close_and_never_depends_on_what_shares_a_pass(encoder_of, kind, monkeypatch):
    monkeypatch.setattr(int8, "ALWAYS_PADDED_LENGTH", 8)
    segments = tiny_encoders.random_segments(random.Random(5), 24)
    with start(encoder_of(kind), quantize="int8", cache_gib=0) as engine:
        assert "int8" in engine.facts["kernels"]
        together = vectors(engine, segments)
        assert engine.statistics().passes == 1
        alone = [vectors(engine, [segment])[0] for segment in segments]
    assert_plain(together, tiny_encoders.stock(encoder_of(kind)), segments, tolerance=0.1)
    assert torch.equal(torch.cat(together), torch.cat(alone))


def test_int8_gives_the_same_numbers_on_a_cpu_without_vnni_and_on_more_threads(encoder, monkeypatch):
    segments = tiny_encoders.random_segments(random.Random(6), 8)
    with start(encoder, quantize="int8") as engine:
        usual = torch.cat(vectors(engine, segments))
    monkeypatch.setattr(int8_graph, "has_exact_int8", lambda: False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with start(encoder, quantize="int8") as engine:
        assert torch.equal(torch.cat(vectors(engine, segments)), usual)


def test_int8_serves_each_adapter_as_it_would_alone(encoder, tmp_path):
    segments, tuned = tiny_encoders.random_segments(random.Random(7), 4), Variant("tuned")
    folder = tiny_encoders.save_adapter(tmp_path, encoder, 1)
    with start(encoder, {BASE: None, tuned: folder}, quantize="int8") as engine:
        assert_plain(vectors(engine, segments), tiny_encoders.stock(encoder), segments, tolerance=0.1)
        adapted = PeftModel.from_pretrained(tiny_encoders.stock(encoder), folder)
        assert_plain(vectors(engine, segments, tuned), adapted, segments, tolerance=0.1)


def test_int8_is_refused_where_it_is_wrong_or_not_implemented(encoder_of, monkeypatch):
    with pytest.raises(LoadError, match="only for these types of encoder"):
        Decider(encoder_of("modernbert"), quantize="int8", device="cpu")
    monkeypatch.setattr(int8, "first_position", lambda config: 9)
    with pytest.raises(LoadError, match="differ from transformers'"):
        start(encoder_of("bert"), quantize="int8")


def test_onnx_runtimes_telemetry_is_off_before_it_is_imported(tmp_path):
    """A stand-in takes the import, so that even a failure of this test sends nothing anywhere."""
    (tmp_path / "onnxruntime.py").write_text("import os; os._exit(os.environ.get('ORT_DISABLE_TELEMETRY') != '1')")
    script = "from turnout.heads.onnx_graph import start_session; start_session(b'', 1)"
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)


def test_an_adapter_that_would_change_the_others_is_served_only_alone(encoder, tmp_path):
    folder = tiny_encoders.save_adapter(tmp_path, encoder, 1, bias="all")
    with pytest.raises(LoadError, match="served alone"):
        start(encoder, {BASE: None, Variant("biased"): folder})


def test_fused_layers_that_differ_give_way_to_the_stock_ones(encoder, monkeypatch, caplog):
    monkeypatch.setattr(fused, "first_position", lambda config: 1)
    segments = tiny_encoders.random_segments(random.Random(4), 3)
    with start(encoder) as engine:
        assert engine.facts["kernels"] == "stock layers" and "fused layers differ" in caplog.text
        assert_plain(vectors(engine, segments), tiny_encoders.stock(encoder), segments)


@pytest.mark.parametrize("seed", range(5))
def test_padding_is_bounded_by_the_groups_that_it_saves(seed):
    segments = tiny_encoders.random_segments(random.Random(seed), 60)
    batch = lay_out(segments, 1, CPU)
    lengths = [len(segment.tokens) for segment in segments]
    assert len(batch.tokens) - sum(lengths) <= CPU_GROUP_COST_ROWS * len(batch.groups)
    assert len(batch.groups) < len(set(lengths))


def test_equal_segments_are_computed_once(encoder):
    shared, first, second = whole(5, 6, 7), whole(8, 9), whole(10, 11, 12, 13)
    with start(encoder) as engine:
        release = hold(engine)
        jobs = [engine.submit(BASE, segments, list) for segments in ([shared, first, shared], [second, shared])]
        release.set()
        assert_plain(jobs[1].result(30), tiny_encoders.stock(encoder), [second, shared])
        vectors(engine, [first, second])
        statistics = engine.statistics()
    assert (statistics.passes, statistics.tokens, statistics.cached_results) == (1, 9, 2)


def test_a_job_takes_what_an_earlier_pass_computed_while_it_waited(encoder):
    segments = [whole(*range(first, first + 30)) for first in (5, 6)]
    with start(encoder, max_batch_tokens=32) as engine:
        release = hold(engine)
        jobs = [engine.submit(BASE, some, list) for some in (segments, segments[1:], segments)]
        release.set()
        assert_plain(jobs[2].result(30), tiny_encoders.stock(encoder), segments)
        jobs[0].result(30)
        assert engine.statistics().tokens == 60


def test_a_short_job_passes_a_long_one_and_a_cancelled_one_never_runs(encoder):
    answered = []
    with start(encoder, max_batch_tokens=32, max_queue=4) as engine:
        release = hold(engine)
        long = engine.submit(BASE, [whole(*[token] * 40) for token in range(5, 9)], lambda _: answered.append("long"))
        cancelled = engine.submit(BASE, [whole(5, 6, 7)], list)
        engine.submit(BASE, [whole(5, 6)], lambda _: answered.append("short"))
        with pytest.raises(Overloaded):
            engine.submit(BASE, [whole(5)], list)
        cancelled.cancel()
        release.set()
        long.result(30)
        assert answered == ["short", "long"] and engine.statistics().tokens == 4 * 40 + 2
    assert engine.health() is Health.STOPPED
    with pytest.raises(TurnoutError, match="closed"):
        engine.submit(BASE, [whole(5)], list)


def test_only_the_job_at_fault_fails(tmp_path):
    broken = tiny_encoders.model()
    broken.embeddings.word_embeddings.weight.data[7] = torch.nan
    broken.save_pretrained(tiny_encoders.save(tmp_path))
    sound = [whole(5, 6), whole(8, 9, 10)]
    with start(tmp_path) as engine:
        release = hold(engine)
        before, faulty, after = (engine.submit(BASE, [segment], list) for segment in (sound[0], whole(6, 7), sound[1]))
        release.set()
        assert isinstance(faulty.exception(30), NotFinite)
        assert_plain(before.result(30) + after.result(30), broken, sound)
        assert engine.health().ok


def test_segments_that_an_encoder_cannot_take_are_refused(encoder):
    with start(encoder) as engine:
        with pytest.raises(ValueError, match="no parent"):
            vectors(engine, [Segment([5], whole(6), [(0, 1)])])
        with pytest.raises(ValueError, match="the window is 48"):
            vectors(engine, [whole(*[5] * 49)])
