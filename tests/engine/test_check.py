"""`turnout check` passes what is sound, and fails each kind of fault that is planted here."""

import shutil
import weakref
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from faults import wrong_for_a_lone_row
from published import WRITERS
from typer.testing import CliRunner

from turnout.cli.main import app
from turnout.engine import Decider
from turnout.engine.checking import answers, run, speed
from turnout.engine.checking.prompts import REQUESTS, PromptReader
from turnout.engine.checking.questions import NAME, PLAIN_QUESTIONS
from turnout.engine.checking.report import Finding, Report, Status
from turnout.engine.checking.run import check
from turnout.engine.models import weights
from turnout.engine.tree import attention, backbone
from turnout.engine.tree.runner import PortableRunner
from turnout.heads.formats import labels
from turnout.heads.formats import set as set_head
from turnout.heads.formats.labels import LabelsFormat
from turnout.heads.formats.replies import ReplyTree
from turnout.heads.formats.untrained import UntrainedFormat
from turnout.heads.formats.vocabulary import Vocabulary

SETTINGS = {"device": "cpu", "dtype": "float32", "cache_gib": 0.05, "max_tokens": 400}


@pytest.fixture(autouse=True)
def one_round_of_timing(monkeypatch):
    monkeypatch.setattr(speed, "MOST_ROUNDS", 1)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A tiny model that has learned the plain questions by heart."""
    folder = tiny.save(tmp_path_factory.mktemp("models") / "taught", "dense", initializer_range=0.05)
    right = [outcome for plain in PLAIN_QUESTIONS for outcome in plain.answers.values()]
    with Decider(folder, **SETTINGS) as decider:
        reader, wording = PromptReader(decider.default), decider.default.checkpoint.wording
        questions = [request.questions[NAME] for request in REQUESTS]
        prompts, replies = [], []
        for request, question, outcome in zip(REQUESTS, questions, right, strict=True):
            segments = reader._readout(request).segments
            if question.type != "score":
                prompts.append(segments[0])
                replies.append(reader._label_tokens(question, wording)[question.outcomes.index(outcome)])
                continue
            # A score is answered in its level's own words, which are read at each fork on their way.
            reply = reader.vocabulary.text(f'Answer: "{question.criteria[int(outcome)]}"')
            first = segments[0].path().tolist()
            shared = max(length for length in range(len(reply)) if first[len(first) - length :] == reply[:length])
            whole = first + reply[shared:]
            on_its_way = [fork for fork in segments if whole[: fork.end] == fork.path().tolist()]
            prompts += on_its_way
            replies += [whole[fork.end] for fork in on_its_way]
    model = tiny.stock(folder)
    trainer, optimizer = backbone.Backbone(model), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(300):
        loss = F.cross_entropy(model.lm_head(torch.cat(trainer.vectors(prompts))), torch.tensor(replies))
        if loss < 0.1:
            break
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def statuses(model, **settings):
    report = check(str(model), **SETTINGS | settings)
    print(report.text())
    return {finding.name: finding.status for finding in report.findings}


def failures(model, **settings):
    return {name for name, status in statuses(model, **settings).items() if status is Status.FAILED}


def test_a_sound_model_passes_every_step(taught):
    result = CliRunner().invoke(app, ["check", str(taught), "--device", "cpu", "--cache-gib", "0.1"])
    assert result.exit_code == 0, result.output
    verdict, *_, last = result.stdout.strip().splitlines()
    assert (verdict, last) == ("PASSED. This model works on this machine.", "```")
    for part in (f"torch {torch.__version__}", "Driver", "kernels", "24 of 24", "Backward pass  ok", "32 at once"):
        assert part in result.stdout
    assert str(taught.parent) not in result.stdout


@pytest.mark.parametrize(
    ("kind", "dtype"), [("hybrid", "float32"), ("moe", "bfloat16"), ("part_sliding", "bfloat16"), ("dense", "float16")]
)
def test_random_weights_compute_rightly_and_answer_wrongly(folder_of, kind, dtype):
    passed = dict.fromkeys(["Prompt", "Forward pass", "Backward pass"], Status.PASSED)
    assert statuses(folder_of(kind), dtype=dtype) == passed | {"Answers": Status.FAILED}


def test_its_passes_include_those_with_one_row_in_the_last_block_cached_and_uncached(dense):
    with Decider(dense, **SETTINGS) as decider:
        start, passes = decider.engine.runner.start, set()

        def note(variant, batch):
            passes.add((len(batch.tokens), len(batch.context_slots) > 0))
            return start(variant, batch)

        decider.engine.runner.start = note
        run._run_trials(decider.default, PromptReader(decider.default))
    assert passes >= {(rows, cached) for rows in (1, 33, 65, 97) for cached in (False, True)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_that_is_wrong_only_at_lengths_that_start_up_does_not_try_fails(taught, dtype, monkeypatch):
    monkeypatch.setattr(attention, "_attend", wrong_for_a_lone_row(attention._attend, 32, least_rows=97))
    assert "Forward pass" in failures(taught, dtype=dtype)


def test_a_kernel_that_misreads_the_cache_fails(taught, monkeypatch):
    with_context = attention._with_context

    def off_by_one(own, pool, tree):
        joined, cached = with_context(own, pool, tree), len(tree.batch.context_slots)
        return torch.cat([pool[tree.batch.context_slots - 1], joined[cached:]])

    monkeypatch.setattr(attention, "_with_context", off_by_one)
    assert "Forward pass" in failures(taught)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_that_is_wrong_only_backward_fails(taught, dtype, monkeypatch):
    by_head = attention._by_head
    monkeypatch.setattr(attention, "_by_head", lambda parts: by_head(parts.detach()))
    assert failures(taught, dtype=dtype) == {"Backward pass"}


def test_a_gpu_that_has_fallen_back_from_its_tuned_kernels_fails(dense, monkeypatch):
    with Decider(dense, **SETTINGS) as decider:
        engine = decider.engine
        engine.runner = PortableRunner(engine.backbone, engine.runner.pools, "portable kernels (they differ by 80%)")
        engine.backbone = SimpleNamespace(device=torch.device("cuda", 0), dtype=torch.bfloat16)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        finding = run._judge_kernels(decider.default)
        assert finding.status is Status.FAILED and "80%" in finding.detail
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
        assert run._judge_kernels(decider.default) is None


def then(function, change):
    return lambda *arguments: change(function(*arguments))


def rendering(change):
    render = UntrainedFormat.render
    return lambda format, request: render(format, request.model_copy(update=change(request)))


WRONG_PROMPTS = {
    "no state": (UntrainedFormat, "render", rendering(lambda _: {"state": ""})),
    "half of the state": (UntrainedFormat, "render", rendering(lambda request: {"state": request.state[:12]})),
    "labels reversed": (labels, "row_scores", then(labels.row_scores, lambda scores: scores.flip(0))),
    "levels reversed": (ReplyTree, "log_probabilities", then(ReplyTree.log_probabilities, lambda found: found.flip(0))),
    "options under other labels": (
        LabelsFormat,
        "_options",
        then(LabelsFormat._options, lambda s: s.replace("A.", "C.")),
    ),
    "no turn for the model": (Vocabulary, "chat_frame", then(Vocabulary.chat_frame, lambda frame: (frame[0], "\n"))),
    "read a token early": (labels, "last", lambda tokens: (len(tokens) - 2, len(tokens) - 1)),
}


@pytest.mark.parametrize("fault", WRONG_PROMPTS)
def test_a_wrong_prompt_fails_even_on_a_model_that_only_guesses(dense, fault, monkeypatch):
    monkeypatch.setattr(*WRONG_PROMPTS[fault])
    with Decider(dense, **SETTINGS) as decider:
        assert PromptReader(decider.default).judge().status is Status.FAILED


def test_a_wrong_prompt_fails_the_known_answers_and_the_command(taught, monkeypatch):
    """For a published format, whose layout is its makers', the answers are the proof."""
    monkeypatch.setattr(answers, "LEAST_ABLE_PARAMETERS", 0)
    scores = LabelsFormat.scores

    def yes_for_no(format, readout, vectors):
        return scores(format, readout, vectors) * (-1 if readout.question.type == "noul" else 1)

    monkeypatch.setattr(LabelsFormat, "scores", yes_for_no)
    result = CliRunner().invoke(app, ["check", str(taught), "--device", "cpu", "--max-tokens", "600"])
    assert result.exit_code == 1
    assert result.stdout.strip().startswith("FAILED: prompt, answers.")


@pytest.mark.parametrize("kind", WRITERS)
def test_published_formats_pass_the_reading_of_their_prompts_and_are_held_to_the_answers(kind, tmp_path):
    WRITERS[kind](tmp_path)
    if kind in ("d3", "jev"):  # One attends both ways, and one has its makers' adapter.
        assert failures(tmp_path) == {"Answers"}
    else:
        with Decider(tmp_path, **SETTINGS | {"max_tokens": 1000}) as decider:
            assert PromptReader(decider.default).judge().status is Status.PASSED


def test_a_set_head_is_held_to_its_layout_and_calibration_but_to_no_known_answer(stored, monkeypatch):
    passed = dict.fromkeys(["Calibration", "Prompt", "Forward pass", "Backward pass"], Status.PASSED)
    assert statuses(stored / "v2/trained") == passed | {"Answers": Status.UNPROVEN}

    monkeypatch.setattr(set_head, "_asked", then(set_head._asked, "Question:{}".format))
    (stored / "v1/base/chat_template.jinja").write_text(tiny.TEMPLATE + " ")
    assert failures(stored / "v2/trained") == {"Calibration", "Prompt"}


def test_the_engines_weights_are_gone_before_the_plain_model_loads(dense, monkeypatch):
    load, loaded, alive = weights.load_base, [], []

    def note(*arguments):
        alive.extend(model() is not None for model in loaded)
        model = load(*arguments)
        loaded.append(weakref.ref(model.get_input_embeddings()))
        return model

    monkeypatch.setattr(weights, "load_base", note)
    check(str(dense), **SETTINGS | {"max_tokens": 200})
    assert alive == [False]


def test_a_model_that_does_not_load_still_gets_a_report(tmp_path):
    report = check(str(tmp_path), device="cpu")
    assert [(finding.name, finding.status) for finding in report.findings] == [("Loading", Status.FAILED)]
    assert "is not a model" in report.text() and "torch" in report.text()
    assert str(tmp_path.parent) not in report.text()


def test_the_report_holds_no_secret_and_no_path(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada lovelace")
    monkeypatch.setenv("TURNOUT_API_KEYS", "first-one,second-one")
    monkeypatch.setenv("TURNOUT_MAX_TOKENS", "100000")
    error = (
        "No file '/home/ada lovelace/models/x/config.json' in /home/ada lovelace, (/srv/ada/x.bin) or ../ada/y for "
        f"org/model. second-one, hf_{'aB3' * 12} and https://ada:pw@mirror.example/f?sig=1 gave 100000 errors."
    )
    text = " ".join(Report({"Model": error}, [Finding("Loading", Status.FAILED, error, error)]).text().split())
    assert not [private for private in ("ada", "lovelace", "second-one", "aB3", "mirror") if private in text]
    assert all(kept in text for kept in ("config.json", "x.bin", "org/model", "100000 errors"))


@pytest.mark.triton
def test_a_gpu_that_has_lost_its_graphs_fails(dense):
    with Decider(dense, **SETTINGS) as decider:
        engine = decider.engine
        engine.backbone.device, found = torch.device("cuda", 0), []
        for description in ("Triton kernels in 20 CUDA graphs", "Triton kernels without CUDA graphs (they differ)"):
            engine.runner.description = description
            found.append(run._judge_kernels(decider.default).status)
    assert found == [Status.PASSED, Status.FAILED]


@pytest.mark.pretrained
def test_a_small_real_model_passes_and_fails_with_another_models_chat_template(tmp_path):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert not failures(name, dtype="auto", cache_gib=None)
    copy = shutil.copytree(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]), tmp_path / "copy")
    (copy / "chat_template.jinja").write_text("[INST] {% for m in messages %}{{ m.content }}\n{% endfor %}[/INST]")
    assert failures(copy, dtype="auto", cache_gib=None) == {"Answers"}
