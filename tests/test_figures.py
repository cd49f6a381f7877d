"""Every table and figure, and the report page, from invented results."""

import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import pandas as pd
import pytest
from synthetic_results import answered, claims, empty_results, full_results, save_systems

from contextclaim_nb.lib.core.catalog import ARTIFACTS, OPTIONAL
from contextclaim_nb.lib.core.errors import InputError
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.files import shipped
from contextclaim_nb.lib.core.results import Results, System
from contextclaim_nb.lib.evaluation.saved import Saved
from contextclaim_nb.lib.reporting import diagrams, figures, findings, score_plots, score_tables
from contextclaim_nb.report import write_report

MODEL = "<script>$x^$&"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    full_results(out / "results", "demo", MODEL)
    figures.write_all(out / "results", out / "figures", out / "report.html")
    return out


@pytest.mark.parametrize("name", [name for name in ARTIFACTS if name not in OPTIONAL])
def test_every_file_is_written_and_says_what_its_numbers_are(run, name):
    files = {path.suffix: path.read_bytes().lower() for path in (run / "figures").glob(f"{name}.*")}
    assert set(files) == ({".csv", ".md", ".tex"} if name in figures.TABLES else {".png", ".pdf", ".txt"})
    others = {"rave_small_model": "not run", "published_tests": "published"}
    said = "diagram" if name in figures.DIAGRAMS else others.get(name, "demo")
    for content in files.values():  # a PDF's title is UTF-16 unless it is all ASCII
        assert said.encode() in content.replace(b"\0", b"")


def test_the_catalog_names_real_notebooks():
    chapters = {path.stem for path in shipped("nbs").glob("*.ipynb")}
    assert {name for artifact in ARTIFACTS.values() for name in artifact.notebooks} <= chapters


def test_the_page_stands_alone_and_names_stay_text(run):
    page = Page(run / "report.html")
    assert "script" not in page.tags and f"{MODEL}-encoder, Baseline" in page.text
    assert all(link.startswith(("#", "data:image/png;base64,")) for link in page.links)
    assert page.tags.count("img") == page.tags.count("figcaption") == len(figures.PLOTS) + len(figures.DIAGRAMS)
    assert "Not run: RAVE §4.2.3: a small open model as the judge." in page.text
    assert (
        page.text.index("This is the demo")
        < page.text.index("Table 4")
        < page.text.index("Table 5")
        < page.text.index("org/tiny: abc123")
    )


@pytest.mark.parametrize("name", ["rave_figure1", "wordcloud", "table4"])
def test_drawing_again_gives_the_same_bytes_whatever_the_users_style(run, tmp_path, name):
    with matplotlib.rc_context({"font.size": 20}):
        files = figures.write_one(Saved(run / "results"), name, tmp_path).files
    assert files == {path.suffix[1:]: path.read_bytes() for path in (run / "figures").glob(f"{name}.*")}


def test_the_k_sweep_is_drawn_in_the_order_of_k_with_precision_and_recall(tmp_path):
    results, rows = empty_results(tmp_path), claims("ct22", ["test"], 10)
    labels = {10: rows["gold"], 3: [1] * 10}
    save_systems(results, "rave_k", {System("rave", "tiny", f"K={k}"): answered(rows, labels[k]) for k in labels})
    lines = score_plots.rave_figure1(Saved(tmp_path)).figure.axes[0].lines
    assert {line.get_label(): line.get_xydata().tolist() for line in lines} == {
        "F1, measured": [[3, 0.75], [10, 1]],
        "precision": [[3, 0.6], [10, 1]],
        "recall": [[3, 1], [10, 1]],
        "F1, majority baseline": [[3, 0.75], [10, 0.75]],
        "F1, published for CT22": [[3, 0.857], [10, 0.854]],
    }


@pytest.mark.parametrize(
    ("stage", "method", "draw"),
    [("rave_k", "K=3", score_plots.rave_figure1), ("rave_signals", "RAVE", score_tables.rave_table3)],
)
def test_scores_come_with_the_credibility_of_their_own_snippets_alone(tmp_path, stage, method, draw):
    results, rows = empty_results(tmp_path), claims("ct22", ["test"], 10)
    save_systems(results, stage, {System("rave", "tiny", method, "web"): answered(rows, rows["gold"])})
    searches = {"dataset": ["ct22", "ct22", "policlaim"], "source": ["web", "another index", "web"]}
    results.save_stats("credibility_changes", pd.DataFrame(searches | {"changed": [7, 0, 4], "n": 10, "k": 3}))
    notes = [note for note in draw(Saved(tmp_path)).notes if "credibility" in note.lower()]
    assert notes == ["Credibility changes the top 3 for 7 of 10 texts of CT22."]


def test_a_figure_of_a_model_at_chance_is_left_out_until_it_is_calibrated(tmp_path):
    results, rows, system = empty_results(tmp_path), claims("ct22", ["test"], 20), System("rave", "tiny", "K=3")
    save_systems(results, "rave_k", {system: answered(rows, [1] * 20)})
    output = figures.write_one(Saved(tmp_path), "rave_figure1", tmp_path)
    assert not output.ran and "Left out, because tiny is at chance" in (tmp_path / "rave_figure1.txt").read_text()
    save_systems(results, "rave_k_calibrated", {system: answered(rows, rows["gold"])})
    plot = score_plots.rave_figure1(Saved(tmp_path))
    assert plot.figure.axes[0].lines[0].get_xydata().tolist() == [[3, 1]]
    assert any(note.startswith("Labels come from a threshold") for note in plot.notes)


def test_errors_are_counted_by_the_seeds_that_made_them(tmp_path):
    results, rows = empty_results(tmp_path), claims("ct22", ["test"], 50)  # gold 1 1 1 0 0, ten times
    system, by_seed = System("encoder", "tiny", "ContextClaim"), iter([[0, None, 1, 1, 1], [1, 1, 1, 1, 1]])
    frames = {system: lambda: answered(rows, [*next(by_seed), *rows["gold"][5:]])}
    save_systems(results, "encoders", frames, seeds=[1, 2])
    results.save_stats("analysed", results.predictions()[["family", "system", "stage"]][:1])
    false_positives, false_negatives = score_plots.figure4(Saved(tmp_path)).figure.axes[1].containers
    assert (list(false_positives.datavalues), list(false_negatives.datavalues)) == ([0, 2], [1, 0])
    assert not figures.write_one(Saved(tmp_path), "table10", tmp_path).ran


def test_figure_2_spells_the_emoji_out_as_cleaning_does():
    texts = [" ".join(text.get_text().split()) for text in diagrams.figure2().figure.axes[0].texts]
    assert "The FDA authorised the Pfizer vaccine for emergency use in December 2020 syringe COVID19" in texts


def test_a_run_with_nothing_saved_reads_not_run(tmp_path):
    contents = write_report(Experiment.open("demo", out=tmp_path))
    assert set(contents.query("status == 'drawn'").index) == {*figures.DIAGRAMS, "published_tests"}
    tables = [path for path in tmp_path.glob("figures/*.csv") if path.stem != "published_tests"]
    assert all("not run" in path.read_text(encoding="utf-8") for path in tables)
    assert Page(tmp_path / "report.html").tags.count("img") == len(figures.DIAGRAMS)


def test_a_report_on_other_data_has_no_published_number(run, tmp_path):
    results = Results(shutil.copytree(run / "results", tmp_path / "results"))
    results.save_run({"profile": "mine", "label": "measured", "version": "0", "own_data": True})
    saved = Saved(results.folder)
    tables = [figures.write_one(saved, name, tmp_path) for name in ("verdicts", "leaderboard", "published_tests")]
    texts = [*(table.files["csv"].decode() for table in tables), *findings.opening(saved)]
    assert len(texts) == 8 and not re.search("published|CT22|PoliClaim|detector", " ".join(texts), re.IGNORECASE)


@pytest.mark.parametrize(
    ("families", "said"),
    [
        (["decoder"], "decoder rows"),
        (["encoder"], "some encoder rows"),
        (["encoder", "decoder", "rave"], "some RAVE, decoder and encoder rows"),
    ],
)
def test_rows_from_another_profile_are_named(tmp_path, families, said):
    rows = answered(claims("ct22", ["test"], 2), [1, 0])
    with empty_results(tmp_path).stage("encoders") as save:
        save(System("encoder", "first", "Baseline"), 42, rows, {"profile": "invented"})
        for family in families:
            save(System(family, f"second {family}", "Baseline"), 42, rows, {"profile": "other"})
    assert Saved(tmp_path).source == f"Measured with the profile invented; {said} with other."


def test_show_draws_only_what_the_run_is_after(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(figures, "display", shown.append)
    for name in ("table4", "table5"):
        figures.show(Experiment.open("demo", out=tmp_path, targets=["table4"]), name)
    assert {path.stem for path in tmp_path.glob("figures/*")} == {"table4"}
    assert [item.data for item in shown] == [(tmp_path / "figures/table4.md").read_text(encoding="utf-8")]


def test_a_folder_without_results_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="holds no results"):
        figures.write_all(tmp_path, tmp_path / "figures", tmp_path / "report.html")
    assert not list(tmp_path.iterdir())


def test_drawing_and_scoring_import_no_model_library():
    code = (
        "import sys, contextclaim_nb.lib.core.catalog; print('pandas' in sys.modules);"
        "import contextclaim_nb.lib.reporting.figures, contextclaim_nb.lib.evaluation.scoring;"
        "print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "set()"]
