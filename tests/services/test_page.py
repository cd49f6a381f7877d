"""The page that `detect --out page.html` writes, opened from disk in a real Chromium."""

import csv
import io
import os
import shutil

import pandas as pd
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from contextclaim_nb.lib.detection.cards import Cards
from contextclaim_nb.lib.detection.page import PAGE_ROWS, Columns, page_parts, write_page

CHROMIUM, DRIVER = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on PATH")

MARKUP = "</span></script><img src=x onerror=\"document.title='ran'\"> it's {{ 7*7 }} &amp; <!--"
ARABIC = "ارتفعت الإيجارات بنسبة 9% في العام الماضي."
NAMES = ["speaker", "time", "text", "verifiable", "probability", "status"]
ROWS = [
    (1, ["Ana", "0:04", "Good evening.", 0, 0.1, "ok"]),
    (1, ["Ana", "0:06", "Rents rose 9%.", 1, 0.95, "ok"]),
    (2, ["<b>Ben</b>", "0:10", '=HYPERLINK("x");+1', 1, 0.99, "ok"]),
    (2, ["<b>Ben</b>", "0:12", MARKUP, 1, 0.6, "ok"]),
    (3, ["Ana", "0:20", "We did well.", 0, 0.4999, "ok"]),
    (4, ["@Dina", "0:31", ARABIC, 1, 0.8, "unmeasured language"]),
    (5, ["Ana", "0:40", "https://example.org/" + "a" * 200, None, None, "link only"]),
]


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    def show(rows=ROWS, width=1280, threshold=0.5, parts=None):
        columns = Columns.find(NAMES, 2, 3)
        write_page(tmp_path / "page.html", parts or page_parts(columns, rows, threshold, "<i>.vtt", is_document=True))
        screen = {"width": width, "height": 760, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get((tmp_path / "page.html").as_uri())

    yield show
    assert browser.get_log("browser") == []  # a script's error, or something that the security policy had to stop


def one(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()
    return browser.switch_to.active_element


def in_view(browser, element):
    script = "const [r] = arguments[0].getClientRects(); return document.elementFromPoint(r.x + 2, r.y + r.height / 2)"
    return WebDriverWait(browser, 10).until(lambda _: browser.execute_script(script, element) == element)


def test_texts_stay_text_and_nothing_is_fetched(browser, show):
    show()
    assert texts(browser, ".sentence") == [cells[2] for _, cells in ROWS]
    assert texts(browser, "#list .words") == [ROWS[at][1][2] for at in (2, 1, 5, 3)]
    assert texts(browser, "#list li:first-child bdi") == ["<b>Ben</b>", "0:10"]
    assert browser.title.startswith("<i>.vtt") and texts(browser, "img, b") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert "worth checking" in one(browser, "header").text and "1 of 7" in one(browser, "#language").text


def test_the_slider_and_the_speaker_filter_change_both_views(browser, show):
    show(threshold=0.4999)
    assert one(browser, "#count").text == "5 of 7 marked"
    one(browser, "#threshold").send_keys(Keys.ARROW_RIGHT * 10)
    assert one(browser, "output").text == "0.60" and MARKUP in texts(browser, ".sentence.claim")
    one(browser, "#threshold").send_keys(Keys.ARROW_RIGHT)
    assert len(texts(browser, ".sentence.claim")) == len(texts(browser, "#list li")) == 3
    Select(one(browser, "#speaker")).select_by_visible_text("Ana")
    assert texts(browser, "#list .words") == ["Rents rose 9%."] and one(browser, "#count").text == "1 of 4 marked"
    assert "Ben" not in one(browser, "#document").text
    one(browser, "#threshold").send_keys(Keys.END)
    assert one(browser, "#none").is_displayed() and not one(browser, "#download").is_enabled()


def test_the_list_is_ranked_by_check_worthiness_where_there_is_any(browser, show):
    worth = [0.01, 0.929, 0.2, 0.55, 0.45, 0.75, None]
    rows = [(line, [*cells, own]) for (line, cells), own in zip(ROWS, worth, strict=True)]
    show(parts=page_parts(Columns.find([*NAMES, "checkworthy"], 2, 3), rows, 0.5))
    assert texts(browser, "#list .words") == [ROWS[at][1][2] for at in (1, 5, 3, 2)]
    assert texts(browser, "#list .claim") == ["0.92", "0.75", "0.55", "0.20"]
    assert texts(browser, "#list .sure") == ["0.92"] and "check-worthiness" in one(browser, "#ranking-title").text


def test_the_download_holds_the_ranked_claims_and_no_formula(browser, show, tmp_path):
    show()
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    one(browser, "#threshold").send_keys(Keys.ARROW_LEFT)
    one(browser, "#download").click()
    [saved] = WebDriverWait(browser, 20).until(lambda _: list(tmp_path.glob("*-claims.csv")))
    assert list(csv.reader(io.StringIO(saved.read_text(encoding="utf-8-sig")))) == [
        NAMES,
        ["<b>Ben</b>", "0:10", "'=HYPERLINK(\"x\");'+1", "1", "0.99", "ok"],
        ["Ana", "0:06", "Rents rose 9%.", "1", "0.95", "ok"],
        ["'@Dina", "0:31", ARABIC, "1", "0.8", "unmeasured language"],
        ["<b>Ben</b>", "0:12", MARKUP, "1", "0.6", "ok"],
        ["Ana", "0:20", "We did well.", "1", "0.4999", "ok"],
    ]


def test_it_works_by_keyboard(browser, show):
    show()
    assert [press(browser, Keys.TAB).get_attribute("id") for _ in range(3)] == ["threshold", "speaker", "download"]
    item = press(browser, Keys.TAB, Keys.ARROW_DOWN)
    assert "Rents rose 9%." in item.text and press(browser, Keys.ENTER).text == "Rents rose 9%."
    assert press(browser, Keys.ESCAPE) == item
    assert press(browser, "n", "n").text == MARKUP and press(browser, "p").text.startswith("=HYPERLINK")


def test_arabic_runs_from_the_right(browser, show):
    show()
    sentence = one(browser, "[data-status='unmeasured language']")
    line, words = sentence.find_element(By.XPATH, "..").rect, sentence.rect
    assert words["x"] + words["width"] == pytest.approx(line["x"] + line["width"], abs=2) and words["x"] > line["x"]


def test_a_phone_shows_one_view_at_a_time_and_never_scrolls_sideways(browser, show):
    show(width=320)
    for view, other in (("document", "ranking"), ("ranking", "document")):
        one(browser, f"[value={view}]").click()
        assert one(browser, f"#{view}").is_displayed() and not one(browser, f"#{other}").is_displayed()
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 320
    one(browser, "#list button").click()
    assert in_view(browser, one(browser, ".sentence.current"))


def test_the_longest_document_lists_a_little_at_a_time_and_reaches_its_end(browser, show):
    rows = [(n // 5, ["Ana", "", f"Rents rose {n} times.", 1, 0.5 + n / 1e6, "ok"]) for n in range(PAGE_ROWS)]
    show(rows)
    one(browser, "#list button").click()
    assert in_view(browser, last := one(browser, ".sentence.current")) and last.text == rows[-1][1][2]
    assert len(texts(browser, "#list li")) == 100
    one(browser, "#more").click()
    assert len(texts(browser, "#list li")) == 200


def test_the_document_can_be_read_without_scripts(browser, show):
    browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        show()
        assert one(browser, ".sentence.claim").text == "Rents rose 9%." and not one(browser, "#controls").is_displayed()
    finally:
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})


def test_a_notebook_shows_the_same_page(browser, show):
    frame = pd.DataFrame([cells for _, cells in ROWS], columns=NAMES)[[*NAMES[2:], "speaker"]]
    show(parts=['<meta charset="utf-8">', Cards(frame)._repr_html_()])
    browser.switch_to.frame(0)
    assert texts(browser, "#list .words") == [ROWS[at][1][2] for at in (2, 1, 5, 3)] and texts(browser, "img") == []
    assert one(browser, "#speaker").is_displayed()
    browser.switch_to.default_content()
