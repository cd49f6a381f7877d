"""The stages together, on a scripted chat server: what is asked again, what fails, and what can be replayed."""

import gzip
import re
import shutil

import pandas as pd
import pytest
from scripted_openai import ScriptedOpenAI, completion, error, prompt_of

from contextclaim_nb.cli.check import check
from contextclaim_nb.cli.estimate import work_left
from contextclaim_nb.cli.scope import choose_notebooks
from contextclaim_nb.data import experiment_posts, load_claims
from contextclaim_nb.encoder_training import run_encoders
from contextclaim_nb.lib.core.errors import ContextClaimError, InputError, ServiceError
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.files import shipped
from contextclaim_nb.lib.core.store import freeze
from contextclaim_nb.rave_evaluation import dev_conditions, few_shot_examples, main_conditions, run_conditions
from contextclaim_nb.summarization import add_context

SMALL = ["data.rows={train=6, dev=2, dev_test=2, test=2}", "rave.rows={posts=4, speeches=2}", "seeds=[42]"]
REFUSAL = completion(None, refusal="I cannot help with that.")


def contexts(experiment):
    return add_context(experiment, experiment_posts(experiment), "summary")


def rave(experiment):
    run_conditions(experiment, "rave", main_conditions(experiment))
    return experiment.results.predictions("rave")


def asked_during(server, action):
    before = len(server.requests)
    action()
    return [prompt_of(body) for body in server.requests[before:]]


@pytest.fixture
def server():
    with ScriptedOpenAI() as server:
        yield server


@pytest.fixture
def served(open_experiment, server):
    return lambda *settings, **options: open_experiment(*SMALL, *server.settings("small"), *settings, **options)


def test_a_change_asks_again_for_just_what_depends_on_it(served, server, tmp_path):
    def everything(*settings):
        return asked_during(server, lambda: (contexts(served(*settings)), rave(served(*settings))))

    first = everything()
    assert len(first) == len(set(first))
    assert everything() == everything("chat.small.concurrency=2", "retrieval.threshold=0.5") == []

    (tmp_path / "summary.txt").write_text("Condense {{ extracts | join(' ') }} for {{ claim }}")
    reworded = everything(f"prompts.summary={tmp_path / 'summary.txt'}")
    assert len(reworded) == sum(prompt.startswith("Summarise") for prompt in first) > 0
    assert all(prompt.startswith("Condense") for prompt in reworded)

    fewer_snippets = everything("rave.k=1")
    assert fewer_snippets and all("<search_results>\n1. " in prompt for prompt in fewer_snippets)


def test_a_refused_summary_is_not_an_empty_context_and_is_asked_again(served, server):
    server.script = iter([REFUSAL])
    failed = contexts(served()).query("status != 'ok'")
    assert len(failed) == 1 and failed["context"].isna().all()
    assert len(asked_during(server, lambda: contexts(served()))) == 1
    assert (contexts(served())["status"] == "ok").all()


def test_a_refused_entity_list_fails_every_method_that_needs_it(served, server):
    server.script = iter([REFUSAL])
    predictions = rave(served())
    failed = predictions[predictions["status"] != "ok"]
    assert failed["id"].nunique() == 1 and failed["label"].isna().all()
    assert set(predictions["method"]) - set(failed["method"]) == {"Text-only"}


@pytest.mark.parametrize("stage", [contexts, rave])
def test_a_stage_with_no_valid_output_stops_the_run(served, server, stage):
    server.otherwise = lambda body: REFUSAL
    with pytest.raises(ContextClaimError, match="no valid output"):
        stage(served())


def test_spent_quota_keeps_what_was_paid_for(served, server):
    server.otherwise = lambda body: error(429, code="insufficient_quota") if len(server.requests) > 2 else None
    with pytest.raises(ServiceError):
        contexts(served("chat.small.concurrency=1"))
    paid, server.otherwise = {prompt_of(body) for body in server.requests[:2]}, lambda body: None
    resumed = asked_during(server, lambda: contexts(served()))
    assert resumed and not paid & set(resumed)


def test_frozen_evidence_replays_a_run_with_everything_switched_off(open_experiment, tmp_path):
    corpus, evidence = shutil.copy(shipped("data") / "sample" / "corpus.jsonl", tmp_path), tmp_path / "evidence.gz"
    settings = [*SMALL, f"search.web.corpus={corpus}", f"search.wikipedia.corpus={corpus}"]
    with ScriptedOpenAI() as server:
        settings += server.settings("small")
        live = open_experiment(*settings, out="live")
        run_encoders(live)
        server.script = iter([REFUSAL])
        rave(live)
    freeze(live.store, evidence)
    (tmp_path / "corpus.jsonl").unlink()

    replay = open_experiment(*settings, f"frozen={evidence}", out="replay")
    assert check(replay, ["07_rave_evaluation"])[0] == []
    run_encoders(replay)
    rave(replay)
    assert (live.results.predictions()["status"] != "ok").any()
    pd.testing.assert_frame_equal(replay.results.predictions(), live.results.predictions(), check_exact=True)
    with pytest.raises(ContextClaimError, match=r"no chat entry for .*Decide whether"):
        rave(open_experiment(*settings, f"frozen={evidence}", "rave.k=1", out="replay"))


@pytest.mark.parametrize(
    "content",
    [b"not gzip", gzip.compress(b'{"contextclaim_evidence": 1}\n' * 99)[:30]],
    ids=["not gzip", "cut off"],
)
def test_damaged_evidence_is_refused(open_experiment, tmp_path, content):
    (tmp_path / "evidence.gz").write_bytes(content)
    with pytest.raises(InputError, match="Cannot read the frozen evidence"):
        contexts(open_experiment(f"frozen={tmp_path / 'evidence.gz'}"))


def test_the_estimate_bounds_the_calls_and_falls_to_nothing(served, server):
    notebooks = ["04_summarization", "07_rave_evaluation"]
    planned = sum(work.count for work in work_left(served(), notebooks) if work.kind == "chat")
    assert not server.requests and not served().out.exists()
    contexts(served()), rave(served())
    assert planned / 2 < len(server.requests) <= planned
    assert work_left(served(), notebooks) == []


def test_a_target_plans_only_what_it_needs(tmp_path):
    experiment = Experiment.open("demo", out=tmp_path, targets=["table4"])
    planned = {work.what for work in work_left(experiment, choose_notebooks([], ["table4"]))}
    assert planned == {"tagging", "Wikipedia searches", "embeddings", "summaries", "training"}


@pytest.mark.parametrize(
    ("read", "planned"),
    [("empty", set()), ("extracts", {"tagging", "Wikipedia searches", "embeddings"})],
)
def test_a_context_that_no_model_reads_is_not_planned(open_experiment, read, planned):
    experiment = open_experiment(f"contexts.control.kind={read}", 'encoders.small.contexts=["control"]')
    assert {work.what for work in work_left(experiment, ["05_encoder_training"])} == {"training", *planned}


def test_a_threshold_is_fitted_on_dev_with_the_same_prompt_and_reported_beside_the_plain_label(served, server):
    def eager(body):  # says Yes to all, but less surely to what has no digit
        no = -9.0 if re.search(r"<text>.*\d.*</text>", prompt_of(body)) else -3.0
        first = {"token": "VER", "logprob": -0.01}
        tokens = [
            {"token": '{"label": "', "logprob": 0},
            first | {"top_logprobs": [first, {"token": "NON", "logprob": no}]},
        ]
        return completion('{"label": "VERIFIABLE"}', tokens=[*tokens, {"token": 'IFIABLE"}', "logprob": 0}])

    server.otherwise = eager
    judge = 'rave.judges.main={methods=["Text-only"], calibrate=true, speeches=false}'
    experiment = served(judge, "rave.rows.posts=all", "rave.examples=2", "rave.definitions.sample_posts=Count digits.")
    plain, fitted = rave(experiment), experiment.results.predictions("rave_calibrated")
    assert set(plain["label"]) == {1} and fitted["label"].tolist() == (plain["log_odds"] > 6).tolist()
    assert set(fitted["label"]) == {0, 1} and set(fitted["split"]) == {"test"}
    [prefix] = {prompt_of(body).partition("<text>")[0] for body in server.requests}
    train = load_claims("sample_posts").query("split == 'train'")
    shown = train[train["text"].map(lambda text: " ".join(text.split()) in prefix)]
    assert "Count digits." in prefix and sorted(shown["gold"]) == [0, 1]


def test_the_audit_leaves_out_the_examples_whose_labels_the_judge_sees(open_experiment):
    def audited(examples):
        experiment = open_experiment("rave.judges.main.audit=true", "rave.rows.dev=8", f"rave.examples={examples}")
        [condition] = dev_conditions(experiment)
        return set(condition.rows["text"]), {text for text, _ in few_shot_examples(experiment, "sample_posts")}

    (every, _), (kept, shown) = audited(0), audited(2)
    assert len(shown) == 2 and shown < every and kept == every - shown


def test_the_error_analysis_plans_only_the_models_that_it_reads(tmp_path):
    work = work_left(Experiment.open("demo", out=tmp_path, targets=["figure4"]), choose_notebooks([], ["figure4"]))
    assert sum(item.kind == "training" for item in work) == 2  # one system, two seeds
