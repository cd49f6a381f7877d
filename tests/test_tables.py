"""What the tables say, from small results whose scores can be worked out by hand."""

import csv
import io

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from synthetic_results import answered, claims, empty_results, save_systems

from contextclaim_nb.lib.core.errors import InputError
from contextclaim_nb.lib.core.experiment import Experiment
from contextclaim_nb.lib.core.files import shipped
from contextclaim_nb.lib.core.results import Results, System
from contextclaim_nb.lib.corpora.votes import save_votes
from contextclaim_nb.lib.evaluation.saved import Saved
from contextclaim_nb.lib.reporting.figures import headline, write_one
from contextclaim_nb.lib.reporting.findings import headline_text
from contextclaim_nb.lib.reporting.formats import Table, to_csv, to_latex, to_markdown


@pytest.fixture
def results(tmp_path):
    return empty_results(tmp_path / "results")


def drawn(results, name):
    "The table's CSV as a frame, and its Markdown."
    files = write_one(Saved(results.folder), name, results.folder.parent / "figures").files
    return pd.read_csv(io.BytesIO(files["csv"])), files["md"].decode()


def encoder(model="tiny", method="Baseline", paper_model="BERT", paper_variant="Baseline"):
    return System("encoder", model, method, paper_model=paper_model, paper_variant=paper_variant)


def judge(method, paper_model="GPT-4o"):
    return System("rave", "tiny", method, "local index", paper_model=paper_model, paper_variant=method)


TEN = claims("ct22", ["test"], 10)  # gold 1 1 1 0 0 1 1 1 0 0


def test_a_stand_in_follows_the_papers_row_under_its_own_name(results):
    save_systems(results, "encoders", {encoder(): answered(TEN, [1, 1, 0, 1, 0, 1, 1, 1, 0, 0])})
    frame, _ = drawn(results, "table4")
    paper, ours, unmatched = frame[:3].to_dict("records")
    assert [paper[name] for name in ("System", "Numbers", "n", "F1")] == ["BERT, Baseline", "published", 251, 0.7706]
    assert [ours[name] for name in ("System", "Numbers", "n", "Accuracy")] == ["tiny, Baseline", "measured", 10, 0.8]
    assert (paper["Always-Yes F1"], ours["Always-Yes F1"]) == (0.745, 0.75)
    assert unmatched["Numbers"] == "published; not run"
    assert frame["Numbers"].str.startswith("published").sum() == 24


def test_the_majority_baseline_is_scored_on_each_systems_own_rows(results):
    frames = {
        encoder("whole"): answered(TEN, TEN["gold"]),
        encoder("capped"): answered(TEN[:4], [1, 1, 1, 0]),
        encoder("failing", paper_model=""): answered(TEN, [None, None, 1, 0, 0, 1, 1, 1, 0, 0]),
    }
    save_systems(results, "encoders", frames)
    ours = drawn(results, "table4")[0].query("Numbers == 'measured'").set_index("System")
    assert ours[["n", "Failed", "Always-Yes accuracy"]].T.to_dict("list") == {
        "whole, Baseline": [10, 0, 0.6],
        "capped, Baseline": [4, 0, 0.75],
        "failing, Baseline": [8, 2, 0.5],
    }
    assert "Failed predictions, left out: 2." in headline(results.folder)
    lines = [line.split("|")[1:] for line in drawn(results, "table4")[1].splitlines() if "Majority" in line]
    assert len(lines) == 4  # the paper's 251 rows, and our 10, 4 and 8


def test_demo_rows_are_named_as_the_sample(tmp_path):
    results, rows = empty_results(tmp_path / "results", "demo"), claims("sample_speeches", ["test"], 10)
    save_systems(results, "rave", {judge("RAVE"): answered(rows, rows["gold"])})
    frame, markdown = drawn(results, "rave_table2")
    assert (
        frame.query("Numbers == 'demo'")["Data"].item() == "Sample speeches test, beside the published PoliClaim test"
    )
    assert "Demo numbers" in markdown and "easured" not in markdown


def test_the_small_judge_has_a_table_of_its_own(results):
    frames = {judge("RAVE"): answered(TEN, TEN["gold"]), judge("RAVE", "Llama-3B"): answered(TEN, [1] * 10)}
    save_systems(results, "rave", frames)
    for name, f1 in {"rave_table2": 1, "rave_small_model": 0.75}.items():
        assert drawn(results, name)[0].query("Numbers == 'measured'")["F1"].item() == f1


def test_ablations_are_measured_from_rave_and_caveats_appear_only_when_true(results):
    snippets = pd.DataFrame({"dataset": "ct22", "tier": ["a", "b"], "credibility": [1, 0.5], "source": "local index"})
    frames = {judge("RAVE"): answered(TEN, TEN["gold"])}
    for counts, limited in [([5, 5], False), ([5, 0], True)]:
        if limited:
            frames[judge("Relevance only")] = answered(TEN, [1] * 10)
        save_systems(results, "rave_signals", frames)
        results.save_stats("snippets", snippets.assign(n=counts))
        frame, markdown = drawn(results, "rave_table3")
        assert ("has the same credibility" in markdown) == ("tiny, Relevance only on" in markdown) == limited
    assert frame.query("Numbers == 'measured'")["ΔF1"].tolist() == [-0.25, 0]


def test_raves_ranking_is_compared_with_the_same_judges_on_the_rows_that_both_scored(results):
    perfect = answered(TEN, TEN["gold"]).assign(probability=TEN["gold"] * 0.8)
    tied = answered(TEN, [None, *TEN["gold"][1:]]).assign(probability=[None, *[0.5] * 9])
    frames = {judge("RAVE"): perfect, judge("Text-only"): tied[::-1], judge("Rand-K"): perfect.assign(probability=None)}
    frames[System("rave", "another", "Search-K", "local index")] = tied
    for stage in ("rave", "rave_calibrated"):
        save_systems(results, stage, frames)
    [note] = [line for line in drawn(results, "rave_table2")[1].splitlines() if "DeLong" in line]
    assert note.endswith("for tiny on CT22 test: Text-only +0.500 (+0.500 to +0.500).")


def test_a_failed_search_is_not_a_post_without_context(results):
    status = ["ok"] * 8 + ["failed: time-out"] * 2
    found = [1, 0, 2, 1, 0, 1, 1, 1, 0, 0]
    results.save_stats("coverage", TEN.assign(n_extracts=found, status=status, source="index"))
    results.save_stats("entities", TEN.assign(n_entities=found, status=status, model="tiny"))
    coverage, sparsity = (drawn(results, name)[0].query("Numbers == 'measured'") for name in ("table6", "sparsity"))
    assert "Extracts in this run come from: index." in drawn(results, "table6")[1]
    assert coverage.iloc[0, 3:].tolist() == [5, 1, 6, 8, 2, 0.75]
    assert sparsity.iloc[0, 3:].tolist() == pytest.approx([1 / 6, 1 / 2, 8, 2], abs=1e-5)


def test_the_audit_has_one_row_a_check_and_says_where(results):
    found = {"finding": ["leak"] * 3 + ["repeat"], "split": ["dev", "test", "test", "train"], "n": [1, 2, 0, 4]}
    results.save_stats("audit", pd.DataFrame(found).assign(dataset="ct22", other_split=["train", "train", "dev", ""]))
    assert drawn(results, "audit")[0][["Check", "Rows", "Where"]].to_numpy().tolist() == [
        ["leak", 3, "dev and train: 1; test and train: 2"],
        ["repeat", 4, "train: 4"],
    ]


def test_a_small_learning_rate_keeps_its_digits(results):
    results.save_stats("encoder_settings", pd.DataFrame({"setting": ["rate", "epochs"], "tiny": [1.5e-5, 3]}))
    assert "1.5e-05" in drawn(results, "table7")[1]


def test_systems_with_the_same_hyperparameters_share_a_column(results):
    columns = {"a, CC (x)": [1], "a, CC (y)": [1], "b, CC (x)": [1], "b, CC (y)": [2]}
    results.save_stats("encoder_settings", pd.DataFrame({"setting": ["epochs"], **columns}))
    frame, markdown = drawn(results, "table7")
    assert [cell.strip() for cell in markdown.splitlines()[4].split("|")[2:-1]] == ["a, CC", "b, CC (x)", "b, CC (y)"]
    assert set(columns) < set(frame)


@pytest.mark.parametrize("recorded", [False, True])
def test_the_headline_fits_12_lines_of_110_columns_whatever_was_run(results, recorded):
    systems = [System("encoder", f"{n}{'m' * 60}", "ContextClaim", "a-long-name " * 8) for n in range(12)]
    save_systems(results, "encoders", dict.fromkeys(systems, answered(TEN, [1] * 10)))
    saved = Saved(results.folder)
    lines = headline_text(saved, saved if recorded else None).splitlines()
    assert len(lines) == 12 and max(map(len, lines)) <= 110 and any("more, in the report" in line for line in lines)
    assert lines[2].split()[1:] == ["CT22", "10", "-", "0.600", "0.750", "0.600", "0.750", "at", "chance"]
    assert any(line.startswith("Recorded results") for line in lines) == recorded


def test_plain_and_calibrated_labels_are_shown_side_by_side(results):
    ranked = answered(TEN, [1] * 10).assign(probability=1.0, log_odds=40.0 + TEN["gold"])
    save_systems(results, "rave", {judge("RAVE"): ranked})
    save_systems(results, "rave_calibrated", {judge("RAVE"): ranked.assign(label=TEN["gold"])})
    frame, markdown = drawn(results, "rave_table2")
    ours = frame.query("Numbers == 'measured'")[["System", "F1", "AUC"]].to_numpy().tolist()
    assert ours == [["tiny, RAVE", 0.75, 1], ["tiny, RAVE, calibrated", 1, 1]]
    assert "Above chance by AUC" in markdown and "At chance" not in markdown


def test_a_context_that_reads_the_label_is_in_no_table_of_scores(results):
    cued = System("encoder", "tiny", "ContextClaim", "extracts with a 90% cue", "ct22", "BERT", "CC-M")
    save_systems(results, "encoders", dict.fromkeys([encoder(), cued], answered(TEN, TEN["gold"])), [1, 2])
    for name in ("table4", "table9", "leaderboard"):
        assert drawn(results, name)[0].query("Numbers == 'measured'")["System"].str.contains("ContextClaim").sum() == 0
    assert drawn(results, "verdicts")[0]["Verdict"][0] == "not run"
    assert drawn(results, "controls")[0]["Question"].str.startswith("Positive control").tolist() == [True]


def test_one_file_adds_a_row_to_the_leaderboard_and_a_bad_one_is_refused(results):
    save_systems(results, "encoders", {encoder(): answered(TEN, [1, 1, 0, 1, 0, 1, 1, 1, 0, 0])})
    (path := results.folder / "leaderboard" / "Mine.csv").parent.mkdir()
    good = TEN.assign(label=TEN["gold"])
    good.to_csv(path, index=False, encoding="utf-8-sig")
    board = drawn(results, "leaderboard")[0].query("Data == 'CT22 test'").set_index("System")
    assert board.index[0] == "Mine" and board["Accuracy"].dropna().is_monotonic_decreasing
    assert board["n"][["Mine", "tiny, Baseline", "Ready detector", "GPT-4o, RAVE"]].tolist() == [10, 10, 251, 251]
    assert (board["Accuracy low"] <= board["Accuracy"]).sum() == board["Accuracy"].count()
    for bad, words in [
        (good.drop(columns="label"), "label"),
        (good.assign(label=2), "not 0 or 1 on line 2"),
        (good.iloc[[0, 1, 1]], "repeated id on line 4"),
        (good.assign(gold=1), "differs from the dataset's on line 5"),
    ]:
        bad.to_csv(path, index=False)
        with pytest.raises(InputError, match=words):
            drawn(results, "leaderboard")


AWKWARD = ["=SUM(A1)", "@name", "+1+1", "-2+3", "a|b", "<b>x</b> &amp;", "*a* _b_ `c` [d](e) ~~f~~ \\ $g$"]


def test_cells_never_become_formulas():
    table = Table(pd.DataFrame({"=head": AWKWARD[:4], "ΔF1": -0.5}))
    assert list(csv.reader(io.StringIO(to_csv(table)))) == [
        ["'=head", "ΔF1"],
        *([f"'{cell}", "-0.5"] for cell in AWKWARD[:4]),
    ]


def test_cells_stay_text_in_markdown():
    markdown = to_markdown(Table(pd.DataFrame({"System": AWKWARD})), "Title", "Source.")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    cells = [tokens[position + 1].children for position, token in enumerate(tokens) if token.type == "td_open"]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [[("text", cell)] for cell in AWKWARD]


def test_cells_stay_text_in_latex():
    latex = to_latex(Table(pd.DataFrame({"System": [r"\input{x} 5% a_b & $ # α", "[1]"]})), "100%", "Source.")
    assert r"\textbackslash{}input\{x\} 5\% a\_b \& \$ \# $\alpha$ \\" in latex
    assert r"{[}1{]} \\" in latex and r"\caption{100\%. Source.}" in latex


def test_the_recorded_votes_are_policlaims_and_lengths_are_the_papers(data_dir, tmp_path):
    experiment, recorded = Experiment.open("cpu", data_dir, tmp_path), Results(shipped("data") / "results")
    save_votes(experiment)
    votes = experiment.results.predictions("votes")
    assert votes.equals(recorded.predictions("votes"))
    assert (votes["label"] == votes["gold"]).groupby(votes["model"]).sum().to_dict() == {"GPT-3.5": 624, "GPT-4": 704}
    lengths = recorded.stats("content_lengths").query("dataset == 'ct22'")
    assert 19 < (lengths["words"] * lengths["n"]).sum() / 4793 < 21  # the paper says about 20


def test_snippets_from_two_sources_are_counted_apart(results):
    tiers = {"tier": ["Highly authoritative", "Commercial", "Highly authoritative"], "credibility": [1, 0.5, 1]}
    snippets = pd.DataFrame(tiers | {"dataset": "ct22", "n": [3, 4, 9], "source": ["web", "web", "index"]})
    results.save_stats("snippets", snippets)
    changes = pd.DataFrame([{"dataset": "ct22", "k": 3, "n": 5, "changed": 2, "source": "web"}])
    results.save_stats("credibility_changes", changes)
    frame, markdown = drawn(results, "rave_table1")
    assert frame[["Snippets, CT22 (1)", "Snippets, CT22 (2)"]].sum().tolist() == [7, 9]
    assert "web (1); index (2)" in markdown and "2 of 5 texts of CT22 (searching: web)" in markdown
    assert "cannot change which are chosen (searching: index)" in markdown
