"""`contextclaim score`'s reading and matching of files."""

import json
import sys

import pandas as pd
import pytest
from synthetic_results import answered, claims, empty_results, save_systems

from contextclaim_nb.cli.main import main
from contextclaim_nb.lib.core.errors import InputError
from contextclaim_nb.lib.core.results import System
from contextclaim_nb.lib.evaluation.scoring import describe_score, score_file

GOLD = claims("ct22", ["test"], 5)  # ids 000 to 004; gold 1 1 1 0 0
CLEAN = "id,label\n000,1\n001,1\n002,0\n003,1\n004,0\n"


def score(path, gold="ct22/test", against=None):
    return score_file(path, str(gold), against, lambda dataset, split: {("ct22", "test"): GOLD}[dataset, split])


@pytest.fixture
def write(tmp_path):
    def write(content, name="mine.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def own_file(folder, frame):
    results = empty_results(folder)
    save_systems(results, "rave", {System("rave", "tiny", "RAVE"): frame})
    return results.prediction_files()[0]


SAME_PREDICTIONS = {
    "clean": CLEAN,
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "excel": "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n") + ";\r\n",
    "words": " ID , Label \n004,no\n003, YES\n\n002,Unverifiable\n001,TRUE\n000,1.00e+00",
    "our wording": CLEAN.replace("label", "Prediction").replace(",0", ",Not verifiable"),
    "checkthat": "topic\ttweet_id\tclass_label\trun_id\n"
    + "".join(f"COVID-19\t00{number}\t{label}\tmine\n" for number, label in enumerate("11010")),
    "added to a labelled file": "id,label,text,verifiable\n"
    + "".join(f'00{number},0,"two,\nlines",{label}\n' for number, label in enumerate("11010")),
}


@pytest.mark.parametrize("form", SAME_PREDICTIONS)
def test_the_same_predictions_score_the_same_however_they_are_saved(write, form):
    result = score(write(SAME_PREDICTIONS[form]))
    assert result["confusion"] == {"tp": 2, "fp": 1, "fn": 1, "tn": 1}
    assert (result["n"], result["accuracy"], result["f1"], result["always_yes"]["f1"]) == (5, 0.6, 2 / 3, 0.75)
    assert json.loads(json.dumps(result, allow_nan=False)) == result


BAD_FILES = {
    "missing ids: '004'": CLEAN.replace("004,0\n", ""),
    "extra ids: '005'": CLEAN + "005,1\n",
    "missing ids: '001'; extra ids: '1'": CLEAN.replace("001", "1"),
    "repeats ids: '004'": CLEAN + "004,0\n",
    "saved as numbers": CLEAN.replace("001", "1.23457E+18"),
    "'0.7' is not a label .*id 002": CLEAN.replace("002,0", "002,0.7"),
    "no column called .*'guess'": CLEAN.replace("label", "guess"),
    "more than one column called label": "id,label,Label\n000,1,0\n",
    "row without an id: row 3": CLEAN.replace("002", ""),
    "line 3": CLEAN.replace("001,1", "001,1,1"),
    "Every label .* is empty": CLEAN.replace(",1", ",").replace(",0", ","),
    "infinite for ids: '004'": "id,label,probability\n004,0,inf\n",
    "no rows": "id,label\n",
    "Cannot read": "",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(write, message):
    with pytest.raises(InputError, match=message):
        score(write(BAD_FILES[message]))


def test_paths_that_are_not_tables_are_refused(write, tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path, write(CLEAN, "text.parquet")):
        with pytest.raises(InputError, match="Cannot read"):
            score(path)
    with pytest.raises(InputError, match="There is no file"):
        score(write(CLEAN), "absent.csv")


def test_an_empty_label_is_a_failed_row_but_an_empty_gold_label_is_an_error(write):
    path = write(CLEAN.replace("002,0", "002,"))
    result = score(path)
    assert (result["n"], result["failed"], result["recall"], result["always_yes"]["accuracy"]) == (4, 1, 1, 0.5)
    assert "failed and left out: 1" in describe_score(result)
    with pytest.raises(InputError, match="no gold label for ids: '002'"):
        score(write(CLEAN, "other.csv"), path)


def test_long_ids_that_differ_in_their_last_digit_stay_apart(write):
    gold = write("tweet_id\tclass_label\n1000000000000000001\t1\n1000000000000000002\t0\n", "gold.tsv")
    assert score(write("id,label\n1000000000000000002,0\n1000000000000000001,1\n"), gold)["accuracy"] == 1


def test_our_own_file_is_scored_on_the_golds_split(tmp_path):
    path = own_file(tmp_path, answered(claims("ct22", ["dev", "test"], 5), [0] * 5 + [1, 1, 1, 0, 0]))
    assert score(path)["auc"] == score(path)["accuracy"] == score(path, path)["accuracy"] == 1
    assert score(path, f"{path}:ct22/dev")["accuracy"] == 0.4


def test_the_remedy_for_a_capped_run_works(tmp_path):
    rows = pd.concat([GOLD[:3], claims("policlaim", ["test"], 4)], ignore_index=True)
    path = own_file(tmp_path, answered(rows, [1] * 7))
    with pytest.raises(InputError, match="missing ids: '003', '004'") as refusal:
        score(path)
    assert score(path, refusal.value.remedy.partition("--gold ")[2])["n"] == 3
    with pytest.raises(InputError, match="Name one"):
        score(path, path)


def test_two_files_are_compared_row_by_row(write):
    result = score(write("id,label\n004,0\n003,0\n002,1\n001,1\n000,1\n", "best.csv"), against=write(CLEAN))
    paired = result["against"]
    assert (paired["wins"], paired["losses"], paired["mcnemar_p"]) == (2, 0, 0.5)
    assert paired["difference"]["accuracy"] == pytest.approx(0.4)
    assert "+0.4000" in describe_score(result) and "p = 0.5" in describe_score(result)


@pytest.fixture
def command(write, tmp_path, monkeypatch, capsys):
    "`contextclaim score` in this process, in a folder with gold.csv."
    write(GOLD[["id", "gold"]].to_csv(index=False), "gold.csv")
    monkeypatch.chdir(tmp_path)

    def run(*arguments, gold="gold.csv", status=0):
        monkeypatch.setattr(sys, "argv", ["contextclaim", "score", *map(str, arguments), "--gold", gold])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed

    return run


def columns(**cells):
    return pd.DataFrame({"id": GOLD["id"], **{name: list(values) for name, values in cells.items()}}).to_csv(
        index=False
    )


@pytest.mark.parametrize(
    ("gold", "prediction"), [("label", "prediction"), ("verifiable", "verifiable_2"), ("class_label", "my_model")]
)
def test_predictions_beside_gold_labels_are_never_scored_as_perfect(command, write, gold, prediction):
    write(columns(**{gold: "11100", prediction: "11010"}))
    for labels in ("gold.csv", "mine.csv"):
        assert f"'{gold}', '{prediction}'.\nChoose one with --column" in command("mine.csv", gold=labels, status=2).err
        assert json.loads(command("mine.csv", "--column", prediction, "--json", gold=labels).out)["accuracy"] == 0.6


def test_the_detectors_answers_are_not_taken_for_gold_labels(command, write):
    write(columns(truth="11100", verifiable="11010", probability="98172"))
    assert "--gold-column" in command("mine.csv", gold="mine.csv", status=2).err
    assert json.loads(command("mine.csv", "--gold-column", "Truth", "--json", gold="mine.csv").out)["accuracy"] == 0.6
    assert "against itself" in command(write(CLEAN), gold="mine.csv", status=2).err


@pytest.mark.parametrize(
    ("cells", "auc", "message"),
    [
        ({"probability": ["90%", "45.3%", "0.3", "40 %", "1%"]}, 5 / 6, ""),
        ({"probability": "11111", "log_odds": ["inf", 50, 30, 40, 20]}, 5 / 6, ""),
        ({"probability": [0.9, 0.8, 0.3, 0.4, 0.1], "log_odds": [""] * 5}, 5 / 6, ""),
        ({"probability": [0.9, "", 0.3, "n/a", 0.1]}, None, "no probability for ids: '001', '003'"),
        ({}, None, "no column of numbers"),
    ],
)
def test_auc_is_given_or_its_absence_explained(command, write, cells, auc, message):
    printed = command(write(columns(label="11010", **cells)), "--json")
    assert json.loads(printed.out)["auc"] == pytest.approx(auc)
    assert message in printed.err and bool(message) == bool(printed.err)


def test_every_kind_of_bad_id_in_every_file_is_named_at_once(command, write):
    write("id,label\n000,1\n000,1\n,1\n002,0\n003,1\n004,0\n009,1\n", "a.csv")
    write(CLEAN.replace("004,0\n", ""), "b.csv")
    first, second, _ = command("a.csv", "b.csv", status=2).err.splitlines()
    assert "repeats ids: '000'; missing ids: '001'; extra ids: '009'; has a row without an id: row 3" in first
    assert second == "b.csv does not match gold.csv; missing ids: '004'."


def test_several_files_give_one_table_with_the_numbers_of_each_alone(command, write, tmp_path):
    paths = [write(columns(label=labels), f"{labels}.csv") for labels in ("00011", "11100", "11010")]
    command(*paths, "--metrics", "f1,accuracy", "--out", "table.csv")
    table = pd.read_csv(tmp_path / "table.csv", dtype={"System": str}).set_index("System")
    assert table["Accuracy"].to_dict() == {"Majority baseline": 0.6, "00011": 0, "11100": 1, "11010": 0.6}
    assert table["p"].tolist()[2:] == [2 * 2 / 2**5, 2 / 2**3]  # five and three rows won, with Holm's factors 2 and 1
    alone = json.loads(command(paths[2], "--against", paths[0], "--json").out)
    assert json.loads(command(*paths, "--json").out)["systems"][2] == alone
    assert list(table.loc["11010", ["F1 low", "F1 high"]]) == pytest.approx(alone["intervals"]["f1"], abs=1e-5)
    assert table.loc["11010", "Δ F1"] == pytest.approx(alone["against"]["difference"]["f1"], abs=1e-5)


def test_auc_is_compared_on_the_rows_that_both_files_ranked(command, write, tmp_path):
    write("id,label,probability\n000,,\n001,1,0.9\n002,0,0.3\n003,1,0.6\n004,0,0.1\n", "first.csv")  # 3 of 4 pairs
    write("id,label,probability\n004,0,0.2\n003,0,0.3\n002,1,0.8\n001,1,0.9\n000,0,0.1\n", "second.csv")
    command("first.csv", write(CLEAN), "second.csv", "--metrics", "auc", "--out", "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table["Δ AUC"].dropna().to_dict() == {3: 1 - 3 / 4} and table.columns[-1] == "p"


def test_two_files_alone_have_the_tables_difference_in_auc(command, write):
    header = "id,label,probability\n"
    write(header + "000,1,0.9\n001,1,0.8\n002,1,0.7\n003,0,0.2\n004,0,0.1\n", "right.csv")
    write(header + "000,0,0.1\n001,1,0.9\n002,1,0.8\n003,0,0.3\n004,0,0.2\n", "one_wrong.csv")
    write(header + "000,1,0.9\n001,1,0.8\n002,1,0.7\n003,0,0.2\n004,,\n", "one_negative.csv")
    paired = json.loads(command("right.csv", "--against", "one_wrong.csv", "--json").out)["against"]["auc"]
    assert paired["difference"] == pytest.approx(1 / 3)
    assert paired["interval"] == pytest.approx([1 / 3 - 1.96 / 3, 1 / 3 + 1.96 / 3])
    assert "+0.3333" in command("right.csv", "--against", "one_wrong.csv").out.partition("Against")[2].split("AUC")[1]
    for other in (write(CLEAN), "one_negative.csv"):
        assert json.loads(command("right.csv", "--against", other, "--json").out)["against"]["auc"] is None
        assert "AUC" not in command("right.csv", "--against", other).out.partition("Against")[2]


def test_names_stay_text_in_each_format(command, write):
    write(columns(old="11010", new="11100"))
    both = ["mine.csv", "mine.csv", "--column", "old", "--column", "new", "--name", "=a|b", "--name", "50% & x_y"]
    assert r"| =a\|b" in command(*both).out and "\n'=a|b," in command(*both, "--format", "csv").out
    latex = command(*both, "--format", "latex", "--label", "tab:main_results").out
    assert r"50\% \& x\_y & 1.000 (1.000, 1.000)" in latex and r"\label{tab:main_results}" in latex


def test_a_runs_file_is_named_by_its_system(command, tmp_path):
    path = own_file(tmp_path, answered(GOLD, [1, 1, 1, 0, 1]))
    assert f"| tiny, RAVE, seed 42 | {score(path)['auc']:.3f} (" in command(path, "--metrics", "auc").out


def test_the_majority_baseline_follows_the_commonest_label(command, write):
    write(columns(gold="10000"), "rare.csv")
    assert command(write(CLEAN), gold="rare.csv").out.splitlines()[3].split()[-1] == "0.8000"


@pytest.mark.parametrize(
    "options",
    ["--metrics=f2", "--format=html", "--out=a.pdf", "--out=mine.csv", "--out=gold.csv", "--name=a --name=b"],
)
def test_a_bad_option_of_the_table_is_refused(command, write, tmp_path, options):
    path = write(CLEAN)
    assert command(path, *options.split(), status=2).out == ""
    assert path.read_text() == CLEAN and len(list(tmp_path.iterdir())) == 2
