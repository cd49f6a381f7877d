"""`Detector`: the shipped weights, their training, and the papers' methods on new texts."""

import json
import logging
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
import transformers
from scripted_openai import ScriptedOpenAI, completion, prompt_of
from tiny_training import tiny_detector, tiny_detector_study, tiny_model

from contextclaim_nb import detector_training
from contextclaim_nb.cli.detector_benchmark import detector_benchmark
from contextclaim_nb.cli.timing import measure
from contextclaim_nb.data import load_claims, same_text
from contextclaim_nb.detector import Detector
from contextclaim_nb.detector_data import detector_rows
from contextclaim_nb.detector_training import prepare, trained_adapter, write_detector
from contextclaim_nb.encoder_training import EncoderRun, with_rows
from contextclaim_nb.lib.core.errors import InputError
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.files import read_json, shipped, write_json
from contextclaim_nb.lib.core.hardware import Hardware
from contextclaim_nb.lib.corpora.datasets import read_split
from contextclaim_nb.lib.detection import adapter
from contextclaim_nb.lib.detection.detector_scores import checkworthy_scores, detector_scores, recorded
from contextclaim_nb.lib.detection.languages import NAMES, is_other_language
from contextclaim_nb.lib.training.grid import run_grid
from contextclaim_nb.lora_training import DecoderRun

SHIPPED = adapter.SHIPPED
CARD = (shipped("data").parent / "docs" / "model-card.md").read_text(encoding="utf-8")
POSTS = load_claims("sample_posts")["text"]


@pytest.fixture(scope="module")
def ready():
    return Detector.load()


@pytest.fixture(scope="module")
def english():
    return Detector.load("english")


def test_importing_it_prints_nothing_and_loads_no_chapter():
    code = "import sys, contextclaim_nb.detector; assert 'contextclaim_nb.data' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout + done.stderr == ""


def test_a_text_gets_the_same_probability_in_any_batch(ready):
    texts = [*POSTS[:30], "So be it. " * 60]
    together = ready.predict(texts)["probability"]
    for at in (0, 7, 19, 30):
        assert ready.predict(texts[at])["probability"].item() == pytest.approx(together[at], abs=0.01)


def test_a_column_keeps_its_index_and_its_missing_values(ready):
    found = ready.predict(pd.Series(["Rents in Leeds rose 9% last year.", None], index=["b", "a"]))
    assert found["status"].to_dict() == {"b": "ok", "a": "empty"} and found["verifiable"].tolist() == [1, pd.NA]
    assert list(ready.predict([]).columns) == ["text", "verifiable", "probability", "status", "checkworthy"]


def test_a_claim_is_more_worth_checking_than_a_greeting(ready):
    found = ready.predict(["Thank you, Mr. Speaker", "Vaccines cause autism", ""])
    greeting, claim, nothing = found["checkworthy"]
    assert greeting < claim <= found["probability"][1] and pd.isna(nothing)


def test_the_english_detector_keeps_its_columns_and_its_one_language(english, ready):
    dutch = "De huren in Leiden zijn vorig jaar met 9% gestegen."
    assert list(english.predict(dutch)) == ["text", "verifiable", "probability", "status"]
    assert [each.predict(dutch)["status"].item() for each in (english, ready)] == ["unmeasured language", "ok"]


def test_another_language_keeps_its_number_under_a_status_and_one_warning(ready, caplog):
    texts = ["Die Mieten sind im letzten Jahr stark gestiegen.", "Rents rose."]
    found, trusted = ready.predict(texts), ready.predict(texts, language="en")
    assert list(found["status"]) == ["unmeasured language", "ok"] and set(trusted["status"]) == {"ok"}
    assert found.drop(columns="status").equals(trusted.drop(columns="status"))
    assert ready.predict("Ja.", language="de")["status"].item() == "unmeasured language"
    assert caplog.text.count("not in a language") == 1


def test_a_result_shows_as_the_page_and_stays_a_data_frame(ready):
    found = ready.predict(["<b>Rents</b> rose 9%.", None])
    assert isinstance(found, pd.DataFrame) and "<iframe" in found._repr_html_() and "<b>" not in found._repr_html_()
    del found["probability"]
    assert "<iframe" not in found._repr_html_() and "<table" in found._repr_html_()


def test_loading_changes_no_process_wide_setting(tmp_path_factory):
    def settings():
        logs = [(log.level, list(log.filters)) for log in map(logging.getLogger, ("", "transformers.modeling_utils"))]
        bars = transformers.logging.is_progress_bar_enabled()
        return logs, bars, transformers.logging.get_verbosity(), torch.backends.cuda.cudnn_sdp_enabled()

    folder = tiny_detector(tmp_path_factory)
    transformers.logging.set_verbosity_warning()  # other tests' commands have tuned this process
    transformers.logging.enable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(True)
    before = settings()
    Detector.load(folder).predict("Rents rose.")
    assert settings() == before


def test_the_stock_pass_takes_over_when_accel_is_off_or_broken(tmp_path_factory, monkeypatch):
    def scores(*settings):
        found = Detector.load(tiny_detector(tmp_path_factory), settings=["precision=fp32", *settings]).predict(
            POSTS[:8]
        )
        return list(found["probability"])

    packed = scores()
    monkeypatch.setattr(adapter, "upper_half", None)
    assert len(set(packed)) > 1 and scores("accel=false") == pytest.approx(packed, abs=2e-4)
    with pytest.warns(UserWarning, match="without the speed-up for the detector") as caught:
        assert scores() == pytest.approx(packed, abs=2e-4)
    assert len(caught) == 1


@pytest.mark.parametrize("recall", [0.5, 0.9, 0.99, 1])
def test_a_wanted_recall_is_reached_on_the_dev_rows_by_the_highest_threshold(ready, recall):
    dev = recorded(SHIPPED["multilingual"]).query("split == 'dev' and gold == 1")["probability"]
    threshold = ready.predict([], recall=recall).attrs["threshold"]
    assert (dev > threshold).mean() < recall <= (dev >= threshold).mean()


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([3], {}, "Text 1 is not a string"),
        (pd.DataFrame({"text": ["a"]}), {}, "one column"),
        (["a", "a" * 100_001], {}, "Text 2 has 100,001"),
        (["a"], {"threshold": 50}, "from 0 to 1"),
        (["a"], {"threshold": 0.5, "recall": 0.9}, "both"),
    ],
)
def test_bad_arguments_are_named(ready, texts, options, message):
    with pytest.raises(InputError, match=message):
        ready.predict(texts, **options)


@pytest.mark.parametrize(
    ("fixture", "name", "step", "rounding"), [("english", "english", 40, 0.02), ("ready", "multilingual", 100, 0.04)]
)
def test_the_shipped_weights_give_the_recorded_dev_predictions(fixture, name, step, rounding, request, data_dir):
    """Processors round differently. The ready detector's 8 bits alone move a probability by .015 on average."""
    saved = recorded(SHIPPED[name]).query("split == 'dev'").drop_duplicates(["dataset", "id"], keep=False)[::step]
    rows = saved.merge(pd.concat(load_claims(dataset, data_dir) for dataset in saved["dataset"].unique()))
    found = request.getfixturevalue(fixture).predict(rows["text"]).select_dtypes("float64")
    assert len(rows) == len(saved) and (found - rows[list(found)]).abs().mean().max() < rounding


def test_the_model_card_holds_the_recorded_scores():
    def shown(value, row):
        return f"{value:.3f} ({row.low:.3f} to {row.high:.3f})".replace("0.", ".")

    for folder, kind_named in (
        (SHIPPED["english"], False),
        (SHIPPED["multilingual"], False),
        (SHIPPED["multilingual"], True),
    ):
        for split, row in detector_scores(folder, kind_named).filter(like="test", axis=0).iterrows():
            assert shown(row.accuracy, row) in CARD, (folder.name, split)
        assert all(shown(row.ap, row) in CARD for row in checkworthy_scores(folder).itertuples())


@pytest.mark.parametrize(("profile", "name"), [("cpu", "english"), ("open", "multilingual")])
def test_no_held_out_text_is_trained_on(profile, name, data_dir, tmp_path):
    rows = detector_rows(Experiment.open(profile, data_dir, tmp_path))
    letters, trains = rows["text"].map(same_text), rows["split"] == "train"
    assert not set(letters[trains]) & set(letters[~trains])
    assert rows[trains].groupby("dataset").size().to_dict() == read_json(SHIPPED[name] / "detector.json")["trained_on"]


def test_training_does_not_depend_on_the_test_rows(tmp_path_factory):
    experiment = tiny_detector_study(tmp_path_factory)
    rows = detector_rows(experiment)
    assert trained_adapter(experiment, rows[rows["split"].isin(["train", "dev"])]) == trained_adapter(experiment, rows)


def test_a_kind_gets_its_own_probabilities_and_thresholds(tmp_path_factory):
    experiment = tiny_detector_study(tmp_path_factory, "precision=fp32", out="kinds")
    rows = detector_rows(experiment)
    folder = write_detector(experiment, trained_adapter(experiment, rows), rows)
    saved = recorded(folder).merge(load_claims("sample_speeches")).query("split == 'dev'")
    found = Detector.load(folder, kind="speech", recall=1, settings="precision=fp32").predict(saved["text"])
    assert list(found["probability"]) == pytest.approx(list(saved["kind_probability"]), abs=1e-3)
    assert list(found["probability"]) != pytest.approx(list(saved["probability"]), abs=1e-3)
    assert found.attrs["threshold"] == saved.query("gold == 1")["kind_probability"].min()
    for method, message in ((folder, "one of: speech, tweet"), ("english", "Leave out"), ("rave", "Leave out")):
        with pytest.raises(InputError, match=message):
            Detector.load(method, kind="debate")


def test_the_saved_head_gives_the_calibrated_dev_probabilities_from_the_kept_layers(tmp_path_factory):
    settings = ["detector.frozen_layers=0", "detector.layers=1", "detector.learning_rate=0.02", "precision=fp32"]
    experiment = tiny_detector_study(tmp_path_factory, *settings, out="one-layer")
    rows = detector_rows(experiment)
    trained = trained_adapter(experiment, rows)
    saved = recorded(write_detector(experiment, trained, rows)).query("split == 'dev'")["probability"]
    in_training = torch.tensor(read_json(trained / "dev.json")).sigmoid()
    assert saved.std() > 0.02 and list(saved) == pytest.approx(in_training.tolist(), abs=0.005)
    with pytest.raises(InputError, match="has only 2 layers"):
        trained_adapter(tiny_detector_study(tmp_path_factory, "detector.layers=3"), rows)


def test_another_training_reuses_the_frozen_layers_and_the_released_key(tmp_path_factory, monkeypatch):
    tiny_detector(tmp_path_factory)
    monkeypatch.setattr(detector_training, "lower_half", None)
    experiment = tiny_detector_study(tmp_path_factory, "detector.kinds=false", "detector.copies=0")
    key = read_json(trained_adapter(experiment, detector_rows(experiment)) / "done.json")["key"]
    assert list(key) == ["version", "model", "settings", "rows"]
    assert set(key["settings"]) == {"frozen_layers", "epochs", "batch_size", "learning_rate", "rank", "alpha", "seed"}


def test_damaged_frozen_states_are_computed_again(tmp_path_factory):
    experiment, hardware = tiny_detector_study(tmp_path_factory, out="damaged"), Hardware("cpu", torch.float32)
    _, before = prepare(experiment, POSTS[:4], hardware)
    [path] = experiment.out.glob("store/frozen_states/*/*")
    path.write_bytes(path.read_bytes()[:100])
    torch.testing.assert_close(prepare(experiment, POSTS[:4], hardware)[1], before)


def test_a_later_format_and_an_unknown_method_are_refused(tmp_path, tmp_path_factory):
    folder = shutil.copytree(tiny_detector(tmp_path_factory), tmp_path / "copy")
    write_json(folder / "detector.json", {"format": 3})
    for method, message in ((folder, "format version 3"), ("rvae", "no method or saved model 'rvae'")):
        with pytest.raises(InputError, match=message):
            Detector.load(method)


def test_in_fp32_the_detector_gives_the_stock_pipelines_probabilities(open_experiment, tmp_path_factory):
    benchmark = detector_benchmark(
        open_experiment("precision=fp32"), tiny_detector(tmp_path_factory), ["Up.", "Rents rose 9%."]
    )
    both = {name: benchmark.implementations[name] for name in ("ours", "stock")}
    assert both["ours"]()() == pytest.approx(both["stock"]()(), abs=1e-4)
    assert measure(replace(benchmark, implementations=both), rounds=1)["agreement"] == 1


@pytest.mark.parametrize("kind", [EncoderRun, DecoderRun])
def test_a_trained_model_gives_raw_texts_the_probabilities_of_its_run(kind, tmp_path, tmp_path_factory):
    model = tiny_model(tmp_path_factory, "bert" if kind is EncoderRun else "llama3")
    settings = [f"{kind.family}s.small.model={model}", "precision=fp32", "contexts.summary.kind=extracts"]
    settings += ["data.rows={train=4, dev=4, dev_test=2, test=2}", "decoders.small.training.max_tokens=2000"]
    experiment = Experiment.open(
        "demo", out=tmp_path / "run", settings=[*settings, "encoders.small.training.claim_tokens=200"]
    )
    [run] = with_rows(experiment, [kind("small", "ContextClaim", "summary", 42)])
    run_grid(experiment, "stage", [run])
    [path], rows = (
        experiment.results.prediction_files(),
        run.rows.merge(experiment.results.predictions()[["id", "probability"]]),
    )

    detector = Detector.load(path, cache=tmp_path / "cache", recall=1)
    found = detector.predict([*rows["text"], "<b>Leeds</b> " * 300, ""])
    assert list(found["probability"][:-2]) == pytest.approx(list(rows["probability"]), abs=1e-3)
    assert list(found["summary"][:-2]) == list(rows["context"]) and list(found["status"][-2:]) == ["ok", "empty"]
    assert [bool(sources) for sources in found["sources"]] == [bool(summary) for summary in found["summary"]]
    assert found["summary"].any() and "<b>" not in found._repr_html_()

    [origin] = experiment.out.glob("store/steps/*/origin.json")
    origin.unlink()  # as in a run from before there was such a file
    with pytest.raises(InputError, match="Repeat"):
        Detector.load(origin.parent)
    weights = {file: file.stat().st_mtime_ns for file in origin.parent.glob("*.safetensors")}
    run_grid(experiment, "stage", [run])
    assert origin.exists() and weights == {file: file.stat().st_mtime_ns for file in weights}


def test_rave_shows_its_judges_snippets_and_marks_a_refusal(tmp_path):
    def answer(body):
        if "VERIFIABLE" in str(body["response_format"]):
            refused = "Refuse me" in prompt_of(body)
            return completion(None, refusal="No.") if refused else completion('{"label": "VERIFIABLE"}')
        return completion(json.dumps({"entities": [{"name": name, "type": "ORG"}] * (name in prompt_of(body))}))

    name = next(word for word in POSTS[0].split()[1:] if word.istitle() and word.isalpha())
    with ScriptedOpenAI(otherwise=answer) as server:
        rave = Detector.load("rave", settings=[*server.settings("small"), "rave.k=2"], cache=tmp_path)
        found = rave.predict([POSTS[0], "Refuse me."])
    assert found["verifiable"].tolist() == [1, pd.NA] and found["status"][1].startswith("failed")
    assert found["entities"][0] == [{"name": name, "type": "ORG"}] and 0 < len(found["sources"][0]) <= 2
    for source in found["sources"][0]:
        assert source["score"] == pytest.approx(0.6 * source["relevance"] + 0.4 * source["credibility"], abs=1e-3)
        assert any(source["title"] in prompt_of(body) for body in server.requests)
    with pytest.raises(InputError, match="no dev scores"):
        rave.predict([], recall=0.9)


@pytest.mark.slow
def test_the_model_card_holds_the_counts_of_flagged_languages(data_dir):
    rows = re.findall(r"(?m)^\| (\w+(?: [A-Z]\w+)?) (\w+) \| (\d+) \| (\d+) \| (\d+) \|$", CARD)
    assert len(rows) == 7
    for name, split, *counts in rows:
        dataset = name.lower().removesuffix(" english").replace(" ", "_")
        texts = read_split(dataset, split, data_dir)["text"]
        flagged = [sum(is_other_language(text, measured=own) for text in texts) for own in (list(NAMES), ["en"])]
        assert [len(texts), *flagged] == list(map(int, counts)), name
