"""What the first release stored still opens, and the calls in its manual still run. See released/stored_run.py."""

import inspect
import json
import pkgutil
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from released import stored_run

from contextclaim_nb.detector import Detector
from contextclaim_nb.lib.core.errors import InputError, ServiceError
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.prompts import render
from contextclaim_nb.lib.core.results import Results
from contextclaim_nb.lib.core.spending import Ledger
from contextclaim_nb.lib.core.store import Steps, Store
from contextclaim_nb.own_methods import add_method

RUN = Path("runs/released")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(stored_run.HERE / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    shutil.copy(stored_run.HERE / "released.toml", folder)
    return folder


@pytest.fixture
def expected(unpacked, tmp_path, monkeypatch):
    "What the release gave. The test runs in a copy of its folder."
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "released"))
    return json.loads(Path("expected.json").read_bytes())


@pytest.fixture
def without_bf16(monkeypatch):
    "A loaded model takes the processor's best precision, and the release's probabilities were computed in fp32."
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.fixture
def nothing_new(monkeypatch):
    "Fails the test if a call or a step is not found under its key."

    def fetch(self, kind, requests, *_):
        pytest.fail(f"The key of a stored {kind} call has changed. It is now {requests[0]}")

    def step(self, kind, key, compute):
        assert self.step_done(kind, key), f"The key of a stored {kind} step has changed. It is now {key}"
        return self.step_folder(kind, key)

    monkeypatch.setattr(Store, "_fetch", fetch)
    monkeypatch.setattr(Steps, "step", step)


def assert_as_released(predictions, *stages):
    types = {"id": "str", "context": "str", "paper_variant": "str"}
    released = pd.read_csv("predictions.csv", dtype=types, keep_default_na=False, na_values={"probability": ""})
    released = released[released["stage"].isin(stages or released["stage"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(predictions[released.columns], released, check_dtype=False, rtol=1e-12)


def within(new, old):
    "`new` without the settings that `old` lacks."
    return {name: within(new[name], old[name]) for name in old} if isinstance(old, dict) else new


def test_a_profile_means_what_it_meant(expected):
    profile = json.loads(Experiment.open("released.toml").profile.model_dump_json().replace(f"{Path.cwd()}/", ""))
    assert within(profile, expected["profile"]) == expected["profile"]


def test_results_and_the_ledger_open(expected):
    results = Results(RUN / "results")
    assert_as_released(results.predictions())
    assert results.predictions()["log_odds"].isna().all() and (results.stats("nli")["entailment"] > 0).all()
    replies = sum("scripted-model" in path.read_text() for path in RUN.glob("store/calls/chat/*/*.json"))
    assert Ledger(RUN / "store" / "spending").spent() == pytest.approx(replies * (100 * 2.5 + 10 * 10) / 1e6)
    with pytest.raises(ServiceError, match="spending cap"):
        Ledger(RUN / "store" / "spending", cap=0.001).check()


def test_repeating_the_run_asks_for_nothing_and_trains_nothing(expected, nothing_new):
    shutil.rmtree(RUN / "results")
    experiment = Experiment.open("released.toml")
    assert stored_run.run_calls(experiment) == expected["contexts"]
    assert stored_run.run_training(experiment) == expected["tuned"]
    assert_as_released(experiment.results.predictions())


def test_frozen_evidence_replays_without_the_corpus(expected, nothing_new):
    Path("corpus.jsonl").unlink(), Path("index.sqlite").unlink()
    replay = Experiment.open("released.toml", out="replay", settings="frozen=evidence.jsonl.gz")
    assert stored_run.run_calls(replay) == expected["contexts"]
    assert_as_released(replay.results.predictions(), "rave")


def test_the_index_gives_the_same_hits(expected):
    assert stored_run.index_hits() == expected["hits"] and len(expected["hits"]["FDA"]) == 3


def test_trained_models_give_the_same_probabilities(expected, without_bf16):
    assert len(expected["models"]) == 5
    for name, probabilities in expected["models"].items():
        assert max(probabilities) - min(probabilities) > 1e-3  # so that the texts matter
        assert stored_run.model_probabilities(RUN / "store/steps" / name) == pytest.approx(probabilities, abs=1e-4)


def test_the_detector_loads_a_trained_model_by_its_predictions(expected):
    [path] = RUN.glob("results/predictions/encoders/*baseline*")
    saved = pd.read_parquet(path).merge(stored_run.study_posts(Experiment.open("released.toml")))
    scored = Detector.load(path, cache="cache").predict(saved["text"])
    assert scored["probability"].tolist() == pytest.approx(saved["probability"].tolist(), abs=2e-4)


def test_every_public_function_takes_the_arguments_that_it_took(expected):
    "Among them the keyword `study`."
    for name, released in expected["signatures"].items():
        signature = inspect.signature(pkgutil.resolve_name(name))
        positional = [parameter for parameter, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
        assert list(signature.parameters)[: len(positional)] == positional, name
        named = {parameter: has_default for parameter, kind, has_default in released if kind != "VAR_POSITIONAL"}
        signature.bind(**named)
        signature.bind(**{parameter: None for parameter, has_default in named.items() if not has_default})


def test_a_method_is_refused_on_fewer_rows_than_a_released_runs(expected):
    experiment = Experiment.open("released.toml", settings="data.rows.test=2")
    with pytest.raises(InputError, match="other rows"):
        add_method(experiment, "Yes", lambda train, dev, rows, seed: [1] * len(rows))


# The calls below are those of the release's README and docs, but for the names of folders and profiles.


def test_raves_prompt_renders_from_what_the_released_chapter_gives_it(open_experiment):
    given = {"claim": "Rents rose.", "snippets": None, "statistics": None}
    prompt = render(open_experiment(), "rave", **given)
    assert "Rents rose." in prompt and prompt == render(open_experiment(), "rave", **given, definition="", examples=[])


def test_the_recipe_for_one_stage(expected):
    from contextclaim_nb.lib.study import Study
    from contextclaim_nb.summarization import add_context

    posts = pd.DataFrame({"text": ["The FDA authorised the Pfizer vaccine in December 2020."]})
    rows = add_context(Study.open("demo"), posts, "summary")
    assert rows["status"].tolist() == ["ok"] and rows["context"][0]
    assert add_context(study=Study.open("demo"), rows=posts, name="summary").equals(rows)


def test_the_recipe_for_a_trained_encoder(expected, without_bf16):
    from contextclaim_nb.encoder_training import load_encoder

    for name in (name for name in expected["models"] if name.startswith("encoder")):
        classifier = load_encoder(f"runs/released/store/steps/{name}")
        scored = classifier.probabilities(["Rents in Leeds rose 9% last year."], ["Leeds is a city in England."])
        assert scored == pytest.approx(expected["models"][name][:1], abs=1e-4)


def test_the_recipe_for_a_method_of_your_own(expected):
    from contextclaim_nb.lib.study import Study
    from contextclaim_nb.own_methods import add_method
    from contextclaim_nb.report import write_report

    def has_a_digit(train, dev, rows, seed):
        return rows["clean"].str.contains(r"\d")

    study = Study.open("released.toml")
    add_method(study, "Has a digit", has_a_digit, seeded=False)
    write_report(study)
    assert "Has a digit, own − tiny-bert, Baseline" in (RUN / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_recipes_for_the_detector(data_dir, tmp_path):
    scored = Detector.load().predict(["Rents in Leeds rose 9% last year.", "What a lovely morning!"])
    assert list(scored)[:4] == ["text", "verifiable", "probability", "status"]
    assert scored["verifiable"].tolist() == [1, 0]
    rave = Detector.load("rave", profile="cpu", cache=tmp_path)
    assert rave.predict("The FDA authorised the Pfizer vaccine in 2020.")["status"].tolist() == ["ok"]
