import os
import re
import subprocess

import pytest

from orchestrator import Ensemble, ExpertGateError
from tests.support import MARKUP, glyphs, learn_here, program, shapes, stripes


@pytest.fixture
def report(learned_copy, tmp_path):
    learn_here(learned_copy, MARKUP, glyphs("KW", 6), parent="digits", depth=2)
    strays = [(image, "circle") for image, _ in stripes(2, seed=1)]
    tests = {"shapes": shapes(9, seed=1) + strays, MARKUP: glyphs("KW", 3, seed=1)}
    return Ensemble.open(learned_copy).report(tests, output=tmp_path / "report.html")


def section(page, name):
    return re.search(f'<section[^>]* id="{name}">(.*?)</section>', page, re.DOTALL)[1]


def words(html):
    return " ".join(re.sub("<[^>]*>", " ", re.sub('"[^"]*"', "", html)).split())


def test_a_browser_shows_every_part_and_names_stay_text(report, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [
        program("chromium"),
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        report.as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    text = MARKUP.replace("<", "&lt;").replace(">", "&gt;")
    assert re.search(f"<b>digits</b>((?!</li>).)*<b>{re.escape(text)}", page, re.DOTALL)
    assert "shapes 0.750" in words(section(page, "accuracy"))
    assert "shapes 75 25" in words(section(page, "confusion"))
    assert section(page, "relatedness").count("--heat") == 1 + 2 + 3
    assert words(section(page, "misrouted")).count("shapes → stripes") == 4
    [stray] = Ensemble.open(report.with_name("store")).predict(stripes(2, 1)[0][0], reject=False)
    shown = re.search(r"stripes 0, confidence ([\d.]+)", words(section(page, "misrouted")))
    assert float(shown[1]) == pytest.approx(stray["confidence"], abs=0.03)
    assert "held-out images" in words(section(page, "parents"))
    assert {source[:22] for source in re.findall('<img [^>]*?src="([^"]*)"', page)} == {
        "data:image/png;base64,"
    }


def test_a_report_needs_no_data(learned, tmp_path):
    page = Ensemble.open(learned).report(output=tmp_path / "report.html").read_text("utf-8")
    assert "stripes" in section(page, "parents")
    assert 'id="accuracy"' not in page


def test_a_report_does_not_overwrite_a_file_of_another_kind(learned, tmp_path):
    with pytest.raises(ExpertGateError, match=r"FILE\.html"):
        Ensemble.open(learned).report(output=tmp_path / "train.parquet")
