"""What `run --check` says of devices and models. The cards are scripted, since a test cannot have a faulty one."""

import os
from types import SimpleNamespace

import pytest
import torch

from contextclaim_nb.cli import check, main
from contextclaim_nb.cli.estimate import work_left
from contextclaim_nb.data import experiment_posts
from contextclaim_nb.lib.core.files import read_json
from contextclaim_nb.lib.core.hardware import choose_hardware
from contextclaim_nb.lib.core.record import write_record
from contextclaim_nb.rave_evaluation import main_conditions, run_conditions
from contextclaim_nb.summarization import add_context


@pytest.fixture
def card(monkeypatch):
    "A 16 GB card without bf16."
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=16 * 2**30))


def test_a_card_that_torch_has_no_kernels_for_is_told_which_build_to_install(open_experiment, card, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", no_kernel)
    [problem] = check.gpu_problems(open_experiment())
    assert "no kernel image" in problem and "cu126" in problem


@pytest.mark.parametrize(("built_for", "remedy"), [("13.0", "cu126"), (None, "is a CPU build")])
def test_a_card_that_torch_cannot_see_is_named(open_experiment, monkeypatch, tmp_path, built_for, remedy):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 535.104'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    [problem] = check.gpu_problems(open_experiment("gpu_memory=20", "device=cpu"))
    assert "A100 with driver 535.104" in problem and remedy in problem


def test_a_card_without_bf16_gets_fp16_and_the_estimate_follows_the_precision(open_experiment, card, monkeypatch):
    monkeypatch.setattr(check, "device_problems", lambda _: [])
    assert choose_hardware(open_experiment().profile).dtype == torch.float16
    assert check.gpu_problems(open_experiment("gpu_memory=12")) == []
    assert (
        "needs 24 GB of GPU memory in fp32" in check.gpu_problems(open_experiment("gpu_memory=12", "precision=fp32"))[0]
    )


def test_recorded_replies_need_no_work_in_an_empty_folder(open_experiment, tmp_path):
    def decisions_left(*settings):
        experiment = open_experiment(*text_only, *settings, out="empty")
        work = work_left(experiment, ["07_rave_evaluation"])
        assert not experiment.out.exists()
        return sum(item.count for item in work if item.what == "RAVE's decisions")

    text_only = ['rave.judges.main={methods=["Text-only"], speeches=false}', "rave.rows.posts=2"]
    first = open_experiment(*text_only)
    run_conditions(first, "rave", main_conditions(first))
    write_record(first.store, tmp_path / "record")
    record = f"record={tmp_path / 'record'}"
    assert (decisions_left(), decisions_left(record), decisions_left(record, "rave.examples=2")) == (2, 0, 2)


def test_a_record_counts_its_replies_before_the_searches_but_only_for_the_same_inputs(open_experiment, tmp_path):
    def left(*settings, out="empty"):
        experiment = open_experiment(*small, f"record={record}", *settings, out=out)
        work = work_left(experiment, ["04_summarization", "07_rave_evaluation"])
        return [sum(item.count for item in work if item.what == what) for what in ("summaries", "RAVE's decisions")]

    small = ['rave.judges.main={methods=["RAVE"], speeches=false}', "rave.rows.posts=2"]
    small += [f"data.rows.{split}=2" for split in ("train", "dev", "dev_test", "test")]
    first, record = open_experiment(*small), tmp_path / "record"
    add_context(first, experiment_posts(first), "summary")
    run_conditions(first, "rave", main_conditions(first))
    main.record(first.out, record)
    assert left() == [3, 2]  # the other posts name no entity
    main.record(first.out, record, "demo", settings=small)
    assert left() == [0, 0] and not (tmp_path / "empty").exists()

    corpus, prompt = tmp_path / "corpus.jsonl", tmp_path / "rave.jinja"
    corpus.write_text('{"title": "Rent", "text": "What a tenant pays."}')
    prompt.write_text("Is {{ claim }} verifiable?")
    for change in ("retrieval.max_extracts=1", "contexts.summary.max_words=20", f"search.wikipedia.corpus={corpus}"):
        assert left(change) == [3, 0], change
    for change in ("rave.k=1", "rave.hits=1", "rave.examples=2", f"prompts.rave={prompt}", "search.web.service=serper"):
        assert left(change) == [0, 2], change

    # Once the searches have run, each prompt is looked up, whatever the counts say.
    calls = first.store.root.glob("calls/chat/*/*.json")
    all_but_entities = [path for path in calls if read_json(path)["request"]["task"] != "fill"]
    for path in [*all_but_entities, *record.glob("chat-*")]:
        path.unlink()
    assert left(out="out") == [3, 2]


@pytest.mark.parametrize(("cap", "calls"), [("all", 6 + 3 + 3), (4, 4 + 3 + 3), (1, 3)])
def test_the_estimate_caps_the_errors_to_label_for_each_system_and_dataset(open_experiment, cap, calls):
    work = work_left(open_experiment(f"errors.rows={cap}"), ["09_error_analysis"])
    assert [item.count for item in work if item.what == "kinds of error"] == [calls]


def test_every_model_of_the_wrong_kind_is_listed(open_experiment):
    wrong = [f"{key}=sentence-transformers/all-MiniLM-L6-v2" for key in ("ner.model", "nli.model", "chat.small.model")]
    problems, _ = check.check(open_experiment(*wrong), ["04_summarization"])
    assert [problem.split(" cannot be ")[1].split(",")[0] for problem in problems] == [
        "a chat model",
        "a tagger",
        "an NLI model",
    ]
