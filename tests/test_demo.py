"""The whole demo under papermill, once, and what a user does with it afterwards."""

import json
import os
import re
import shutil
import subprocess

import nbformat
import pytest
from commands import COMMAND, contextclaim
from synthetic_results import answered, claims, save_systems

from contextclaim_nb.lib.core.catalog import ARTIFACTS, OPTIONAL
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.files import shipped
from contextclaim_nb.lib.core.results import Results, System


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "locks" not in path.parts)
    return {path: path.read_bytes() if path.suffix != ".safetensors" else path.stat().st_mtime_ns for path in files}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    return out, contextclaim("run", "--out", out)


def test_every_cell_runs_and_every_table_and_figure_is_written(demo):
    out, done = demo
    notebooks = [nbformat.read(path, 4) for path in sorted((out / "notebooks").iterdir())]
    cells = [cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == "code"]
    assert len(notebooks) == 10 and all(cell.execution_count for cell in cells)
    said = "".join(output.text for cell in cells for output in cell.outputs if output.get("name") == "stderr")
    assert not re.search(r"Warning|deprecated|\r", said), said  # transformers' reports of what it loaded may stay
    for name in ARTIFACTS.keys() - OPTIONAL:
        written = {path.suffix for path in (out / "figures").glob(f"{name}.*")}
        assert written >= {".csv", ".md", ".tex"} or written >= {".png", ".pdf"}, name
    assert str(out / "report.html") in done.stdout and "all-MiniLM-L6-v2" in done.stdout


def test_the_demos_encoder_beats_the_majority_baseline_and_the_run_ends_briefly(demo):
    rows = Results(demo[0] / "results").predictions("encoders").query("method == 'Baseline' and split != 'dev'")
    assert (rows["label"] == rows["gold"]).mean() > rows["gold"].value_counts(normalize=True).max()
    assert len(demo[1].stdout.strip().splitlines()) <= 15


def test_every_system_predicts_every_row(demo):
    predictions = Results(demo[0] / "results").predictions()
    rules = predictions["method"].isin(["Always Yes", "Has an entity"])
    assert (predictions["status"] == "ok").all() and predictions["probability"].between(0, 1).equals(~rules)
    assert predictions.groupby("stage")["system"].nunique().to_dict() == {
        **{"encoders": 3, "decoders": 2, "encoders_context_only": 1, "decoders_context_only": 1},
        **{"baselines": 3, "trained_on_posts": 1, "trained_on_speeches": 1},
        **{"rave": 6, "rave_signals": 4, "rave_k": 5, "rave_alpha": 6},
    }


def test_a_finished_run_repeats_with_no_model_to_load(demo, tmp_path):
    out, _ = demo
    before = snapshot(out / "store") | snapshot(out / "results")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = contextclaim("run", "--out", out, **offline)
    after = snapshot(out / "store") | snapshot(out / "results")
    assert "Nothing costly is left to do" in done.stderr
    assert [path for path in after if before.get(path) != after[path]] == []
    for path in (out / "notebooks").iterdir():  # they shared a kernel, and each began as in a new one
        assert next(cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code").execution_count == 1


def test_the_index_notebook_runs_under_plain_papermill(demo, tmp_path):
    out = shutil.copytree(demo[0], tmp_path / "out", ignore=shutil.ignore_patterns("decoder*"))
    command = [
        COMMAND.with_name("papermill"),
        shipped("nbs") / "index.ipynb",
        tmp_path / "index.ipynb",
        "-p",
        "out",
        out,
    ]
    # With the environment active, "python" in the stock kernel description is this one.
    subprocess.run(command, check=True, env=os.environ | {"PATH": f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"})
    assert "Probability that the post is verifiable: 0." in (tmp_path / "index.ipynb").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_detectors_notebooks_run_and_leave_the_other_results_alone(tmp_path):
    results, predictions = Experiment.open("demo", out=tmp_path).results, tmp_path / "results" / "predictions"
    rows = answered(claims("sample_posts", ["test"], 4), [1, 0, 1, 0])
    for stage in ("encoders", "rave"):
        save_systems(results, stage, {System(stage, "earlier", "Baseline"): rows})
    before = snapshot(predictions)
    contextclaim("run", "--only", "11", "12", "13", "--out", tmp_path)
    assert len(before) == 2 and before.items() <= snapshot(predictions).items()
    assert (tmp_path / "detector" / "detector.json").is_file() and (tmp_path / "detector_choices.csv").is_file()


def test_figures_and_score_read_a_runs_results(demo, tmp_path):
    out, _ = demo
    contextclaim("figures", "--results", out, "--out", tmp_path)
    assert (tmp_path / "table4.csv").read_bytes() == (out / "figures" / "table4.csv").read_bytes()

    [path] = (out / "results" / "predictions" / "rave_signals").glob("*relevance-only*")
    rows = Results(out / "results").predictions("rave_signals").query("method == 'Relevance only'")
    scored = json.loads(contextclaim("score", path, "--gold", path, "--json").stdout)
    assert (scored["n"], scored["accuracy"]) == (8, (rows["label"] == rows["gold"]).mean())
