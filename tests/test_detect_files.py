"""What `contextclaim detect` reads and writes, through a tiny detector that notebook 12's code trains."""

import csv
import io
import json
import subprocess
import sys
from datetime import datetime

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from commands import COMMAND, contextclaim
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook, load_workbook
from tiny_training import tiny_detector

from contextclaim_nb.cli import detect
from contextclaim_nb.lib.core.errors import InputError
from contextclaim_nb.lib.io.sentences import split_to_fit
from contextclaim_nb.lib.io.table_writers import write_table
from contextclaim_nb.lib.io.user_texts import open_texts, text_column

TEXTS = ["Café prices rose; by 3,5%", "", "https://example.org/a", '=1+1 "votes"\nagain', " NA"]
TABLE = pd.DataFrame({"ID": ["007", "1400000000000000001", "1.50", "NA", ""], "Tweet Text": TEXTS, "Note": " x "})
STATUSES = ["ok", "empty", "link only", "ok", "ok"]


@pytest.fixture
def score(tmp_path, tmp_path_factory):
    def run(name, content=None, out="out.csv", column="", top=None, **layout):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        path, method = out and tmp_path / out, tiny_detector(tmp_path_factory)
        detect.detect_file(tmp_path / name, column, layout, path, top=top, method=method)
        return path

    return run


def read_csv(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def texts_in(path, content, **options):
    path.write_text(content, encoding="utf-8")
    table = open_texts(path, **options)
    return [cells[text_column(table.names, options.get("column", ""), path)] for _, cells in table.rows()]


def test_every_row_comes_out_as_it_went_in_however_it_was_saved(score, tmp_path, monkeypatch):
    monkeypatch.setattr(detect, "CHUNK", 2)
    clean = read_csv(score("clean.csv", TABLE.to_csv(index=False)))
    assert clean[TABLE.columns].equals(TABLE) and list(clean.columns[3:]) == ["verifiable", "probability", "status"]
    assert list(clean["status"]) == STATUSES and set(clean["verifiable"][[0, 3, 4]]) <= {"0", "1"}
    assert set(clean["verifiable"][[1, 2]]) == set(clean["probability"][[1, 2]]) == {""}

    TABLE.to_excel(tmp_path / "book.xlsx", index=False, startrow=2, startcol=1)
    saved = {
        "germany.csv": ("Claims, March\r\n\r\n" + TABLE.to_csv(index=False, sep=";") + ";;\r\n").encode("cp1252"),
        "unicode.txt": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
        "lines.jsonl": TABLE.to_json(orient="records", lines=True),
        "book.xlsx": None,
    }
    for name, content in saved.items():
        assert read_csv(score(name, content)).equals(clean), name


def test_json_keeps_its_types_and_its_missing_keys(score):
    lines = ['{"id": 1400000000000000001, "text": "Up \\ud83d", "meta": {"rate": 1.50}}', '{"id": "2", "text": null}']
    written = score("in.jsonl", "\n".join(lines), "out.jsonl").read_text().splitlines()
    assert all(out.startswith(line[:-1] + ', "verifiable": ') for line, out in zip(lines, written, strict=True))
    assert [json.loads(line)["status"] for line in written] == ["ok", "empty"]


def test_a_workbook_keeps_its_types_and_runs_no_formula(score, tmp_path):
    book = Workbook()
    for row in (["n", "=day", "text"], [7, datetime(2024, 3, 1), '=HYPERLINK("x")'], [1.5, "a_x0007_b", "#N/A"]):
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    sheet = load_workbook(score("in.xlsx", out="out.xlsx")).active
    assert [row[:3] for row in sheet.values] == list(book.active.values)
    assert {cell.data_type for row in sheet.rows for cell in row} == {"s", "n", "d"}


def test_a_workbook_is_ready_to_read(score):
    sheet = load_workbook(score("in.csv", "id,text\n1,Up.\n2," + "Rents rose. " * 30, "out.xlsx")).active
    assert [sheet.column_dimensions[letter].width for letter in "AB"] == [6, 80]
    assert (sheet.auto_filter.ref, sheet.freeze_panes) == ("A1:E3", "A2")
    assert sheet["B3"].alignment.wrap_text and sheet["B1"].font.bold and not sheet["B2"].font.bold


def test_every_start_of_a_formula_is_warned_of(score, capsys):
    score("in.csv", "n,text\n1,=1+1\n2,+A1\n3,-2+3\n4,@SUM(A1)\n-5.5,Up = down\n")
    assert "may run as a formula: 4." in capsys.readouterr().err


def test_a_list_or_an_object_is_not_scored_as_text(score):
    found = read_csv(score("in.jsonl", '{"text": ["Rents rose."]}\n{"text": {"en": "Up."}}\n{"text": "[Up]"}'))
    assert list(found["status"]) == ["not text", "not text", "ok"] and list(found["probability"][:2]) == ["", ""]


DEBATE = "Speaker,Time,text\nAna,0:04,Hello. Rents rose.\nBen\x1b[2J,0:10,<b>No</b>. They fell. We won.\nAna,0:20,\n"


def test_the_top_rows_are_the_likeliest_in_order(score, capsys, monkeypatch):
    every = read_csv(score("debate.csv", DEBATE, sentences=True))
    best = every.sort_values("probability", ascending=False, kind="stable", ignore_index=True)
    assert len(every) == 6 and read_csv(score("debate.csv", top=3, sentences=True)).equals(best[:3])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    score("debate.csv", out=None, top=99, sentences=True)
    shown = capsys.readouterr().out.splitlines()[1:]
    assert len(shown) == 5 and "\x1b" not in "".join(shown)
    assert all(
        line.endswith(f", {row.Time}] {row.text}") for line, row in zip(shown, best[:5].itertuples(), strict=True)
    )


def test_the_ready_detector_ranks_by_its_own_check_worthiness(tmp_path, capsys, monkeypatch):
    trivial, weighty = (
        "I had toast for breakfast at seven this morning.",
        "Crime is going up because of their policies.",
    )
    (tmp_path / "in.csv").write_text(f"text,checkworthy\n{trivial},0.9\n{weighty},0.1\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "120")
    detect.detect_file(tmp_path / "in.csv", "", {}, None, top=2)
    printed = capsys.readouterr()
    header, first, second = (line.split(maxsplit=4) for line in printed.out.splitlines())
    assert header[2:4] == ["probability", "checkworthy"] and "checkworthy_2" in printed.err
    assert (first[4], second[4]) == (weighty, trivial) and first[3] > second[3] and first[2] < second[2]


def test_a_page_holds_every_row_in_its_paragraph(score):
    every = read_csv(score("debate.csv", DEBATE, sentences=True))
    page = BeautifulSoup(
        score("debate.csv", out="page.html", sentences=True).read_text(encoding="utf-8"), "html.parser"
    )
    assert [json.loads(span["data-row"])[1] for span in page.select(".sentence")] == every.to_numpy().tolist()
    assert [p.text for p in page.select(".passage p")] == list(read_csv(io.StringIO(DEBATE))["text"])
    assert [span.text for span in page.select(".sentence.claim")] == list(every["text"][every["verifiable"] == "1"])


def test_a_users_columns_keep_names_that_we_use_too(score):
    found = read_csv(score("in.csv", "text,status\nRents rose.,draft\n"))
    assert found[["status", "status_2"]].to_numpy().tolist() == [["draft", "ok"]]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\nRents rose, again\n""\n\nNo\n', ["Rents rose, again", "", "No"]),
        ("a.csv", "Claim\nRents rose.\n", ["Rents rose."]),
        ("a.csv", 'id, text\n1, "Up, again"\n', ["Up, again"]),
        ("a.csv", "id,type,long text\n1,text,Up\n2,image,Down\n", ["Up", "Down"]),
        ("a.csv", "Tweet, March\nid;text\n1;Up\n2;Down\n", ["Up", "Down"]),
        ("stdin", "id,text\n1,Up. Down.\n", ["Up. Down."]),
        ("stdin", '\n{"text": "Up. Down."}\n', ["Up. Down."]),
        ("stdin", "Thank you, friends. Rents rose, again.", ["Thank you, friends.", "Rents rose, again."]),
        ("a.txt", "Statement\n\nJoin me. We won.\n", ["Statement", "Join me.", "We won."]),
        (
            "a.txt",
            "In a post, tweet, or\nmessage we said so. It\nis true.",
            ["In a post, tweet, or message we said so.", "It is true."],
        ),
    ],
)
def test_the_kind_of_file_and_its_texts_are_found(name, content, texts, tmp_path):
    assert texts_in(tmp_path / name, content) == texts


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "no;left;right\n1;a, b;c\n", {}, "columns are 'no', 'left', 'right'"),
        ("stdin", "no,left,right\n1,a,b\n", {}, "columns are 'no', 'left', 'right'"),
        ("a.csv", "claim,quote\na,b\n", {}, "more than one"),
        ("a.csv", "Rents rose.\nThey fell.\n", {}, "--format lines"),
        ("a.csv", "id,text\n1,a\n", {"column": "body"}, "no column 'body'"),
        ("a.csv", "id,text\n1,a\n2," + "a" * 100_001, {}, "line 3 has a cell of 100,001"),
        ("a.csv", "id,text\n1,a\n2," + "a" * 200_000, {}, "line 3: a cell has more than 100,000"),
        ("a.csv", "text\n" + "a" * 200_000, {}, "more than 100,000"),
        ("a.csv", "text\n" + "a" * 40_000, {"out": "out.xlsx"}, "does not fit in Excel"),
        ("a.csv", "text\na\n", {"out": "a.csv"}, "is the input"),
        ("a.csv", "text\na\n", {"out": "a.html", "top": 3}, "Leave out --top"),
        ("a.csv", "text\n" + "a\n" * 50_001, {"out": "a.html"}, "50,000 rows that a page holds"),
        ("a.csv", "text\na\n", {"out": "a.pdf"}, "Cannot write"),
        ("a.txt", "Up.".encode("utf-16-le"), {}, "--encoding"),
        ("a.txt", " \n", {}, "empty"),
        ("a.docx", "PK", {}, "plain text"),
        ("missing.csv", None, {}, "No such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_by_its_cause_and_nothing_is_written(name, content, options, message, score, tmp_path):
    with pytest.raises(InputError, match=message):
        score(name, content, **options)
    assert {path.name for path in tmp_path.iterdir()} <= {name}


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_an_interrupted_output_leaves_the_old_file(suffix, tmp_path):
    def rows():
        yield ["a"]
        raise KeyboardInterrupt

    (path := tmp_path / f"out{suffix}").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(path, ["text"], rows())
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.text('ab ,;\t"\r\n=é\x07_', max_size=9), min_size=1, max_size=4), st.sampled_from(detect.WRITTEN))
def test_what_we_write_reads_back_the_same(tmp_path_factory, texts, suffix):
    path, rows = tmp_path_factory.getbasetemp() / f"any{suffix}", [[str(n), text] for n, text in enumerate(texts)]
    write_table(path, ["id", "text"], rows)
    assert [[cell or "" for cell in cells] for _, cells in open_texts(path).rows()] == rows


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("aB .?\n", max_size=80), st.integers(1, 20))
def test_pieces_fit_and_lose_nothing(text, limit):
    pieces = split_to_fit(text, lambda piece: len(piece) <= limit)
    assert all(len(piece) <= limit for piece in pieces) and "".join("".join(pieces).split()) == "".join(text.split())


def test_the_command_scores_a_piped_speech_offline_once_the_model_is_there(monkeypatch):
    first = contextclaim("detect", "--text", "Rents in Leeds rose 9% last year.", "--recall", "0.9")
    assert first.stdout.startswith(
        "text,verifiable,probability,status,checkworthy\nRents in Leeds rose 9% last year.,1,0."
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    speech = "Good evening, friends!\n\nOur café hired 40 people in 2023. Thank you.".encode("cp1252")
    done = subprocess.run([COMMAND, "detect", "-"], input=speech, capture_output=True, check=True)
    rows = [row[:2] for row in csv.reader(io.StringIO(done.stdout.decode()))][1:]
    assert rows == [["Good evening, friends!", "0"], ["Our café hired 40 people in 2023.", "1"], ["Thank you.", "0"]]
