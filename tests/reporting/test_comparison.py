"""Comparisons of results files, which need no host."""

import base64
import copy
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ciou_plugin import compare
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.fingerprints import first_version
from ciou_plugin.data.records import Source
from ciou_plugin.engine import folders
from ciou_plugin.evaluation.interval import difference
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.results import read_results
from ciou_plugin.reporting import tables
from ciou_plugin.reporting.comparison import wording
from tests.data.samples import save
from tests.evaluation.simulated import results_file

NAMES = ["<script>alert(1)</script>", r"$\frac{a$ | 50% & b_c", "細胞"]
FILE_NAME = "<img src=x onerror=y>"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    """A data set with awkward names, and three seeds each of a rough and a fine detector."""
    folder = tmp_path_factory.mktemp("runs")
    shutil.copytree(shapes, folder / "data")
    contents = json.loads((shapes / "val.json").read_text())
    for category, name in zip(contents["categories"], NAMES, strict=True):
        category["name"] = name
    for image in contents["images"]:
        name = f"{FILE_NAME}{image['id']}.png"
        (folder / "data/images" / image["file_name"].rpartition("/")[2]).rename(folder / "data/images" / name)
        image["file_name"] = name
    (folder / "data/val.json").write_text(json.dumps(contents))
    dataset = read_dataset(Source(folder / "data/val.json"), masks=True)
    for seed in range(3):
        results_file(folder / f"rough{seed}.json", dataset, seed, 0.12, masks=True)
        results_file(folder / f"fine{seed}.json", dataset, seed, 0.03, masks=True)
    (folder / "taken.py").touch()
    results_file(folder / "boxes.json", dataset, 0, 0.1)
    return folder


@pytest.fixture(scope="module")
def compared(runs):
    return compare(baseline=f"{runs}/rough*", candidate=f"{runs}/fine*", data=runs / "data", work_dir=runs / "report")


@pytest.fixture(scope="module")
def report(compared):
    return compared.folder


def test_better_boxes_are_declared_better_and_equal_masks_are_not(runs, report):
    stored = json.loads((report / "report.json").read_text())
    [found] = stored["differences"]
    assert [found["bbox"]["metrics"][metric]["verdict"] for metric in ("AP", "AP75", "AR100")] == ["better"] * 3
    assert found["segm"]["metrics"]["AP"]["verdict"] == "no clear difference"
    dataset = read_dataset(Source(runs / "data/val.json"))
    ap = {path.stem: evaluate(read_results(path, dataset), "bbox").summary["AP"] for path in runs.glob("*.json")}
    assert found["bbox"]["metrics"]["AP"]["per_seed"] == pytest.approx(
        [ap[f"fine{n}"] - ap[f"rough{n}"] for n in "012"]
    )


def test_the_page_needs_no_other_file_and_keeps_names_as_text(report):
    page = Page((report / "report.html").read_text())
    assert all(source.startswith("data:image/") for source in page.sources)
    assert "script" not in page.tags
    assert all(name in page.text for name in (*NAMES, FILE_NAME))
    assert page.text.index("better in box AP") < page.text.index("Box differences in AP")
    plots = [base64.b64decode(source.partition(",")[2]) for source in page.sources if "svg" in source[:20]]
    labels = {text for plot in plots for text in ElementTree.fromstring(plot).itertext()}
    assert set(NAMES) <= labels


def test_the_tables_beside_the_page_keep_names_as_text(report):
    rendered = Page(MarkdownIt().enable("table").render((report / "report.md").read_text()))
    assert all(name in rendered.text for name in NAMES)
    assert r"\$\textbackslash{}frac\{a\$ \textbar{} 50\% \& b\_c &" in (report / "report.tex").read_text()


@given(st.text(st.sampled_from("ab \\`*_[]()<>|&;$~#!\n"), max_size=12))
def test_any_name_fills_exactly_one_markdown_cell(name):
    table = tables.Table("T", ["A", "B"], [[f"x{name}x", "end"]])
    page = Page(MarkdownIt().enable(["table", "strikethrough"]).render(tables.markdown(table)))
    assert page.tags == {"h2", "table", "thead", "tbody", "tr", "th", "td"}
    assert f"x{tables.one_line(name)}x\nend" in page.text


def test_a_folder_rebuilds_the_same_report_until_its_data_change(runs, report, command, tmp_path):
    copy = shutil.copytree(report, tmp_path / "copy", ignore=shutil.ignore_patterns("report.*", ".*"))
    assert json.loads(command("compare", copy, "--json"))["interval_covers"] == ["seeds", "images"]
    assert (copy / "report.html").read_bytes() == (report / "report.html").read_bytes()

    data = shutil.copytree(runs / "data", tmp_path / "data")
    first, second, *_ = data.glob("images/<*")
    shutil.copy(first, second)
    record = copy / "comparison.json"
    record.write_text(record.read_text().replace(str(runs / "data"), str(data)))
    assert "have changed" in command("compare", copy, refused=True)


def test_one_seed_says_what_its_interval_leaves_out_and_the_last_report_is_kept(runs, report, command, tmp_path):
    folder = shutil.copytree(report, tmp_path / "copy")
    sides = ["--baseline", runs / "boxes.json", "--candidate", runs / "fine0.json"]
    printed = command("compare", *sides, "--val-annotations", runs / "data/val.json", "--work-dir", folder)
    assert "cover only the choice of the 12 images" in printed
    assert "Mask" not in printed
    assert (folder / "earlier/report/report.html").read_bytes() == (report / "report.html").read_bytes()


def test_named_rows_are_corrected_for_their_number_and_only_clear_differences_are_marked(runs, command, tmp_path):
    rows = [f"Rough={runs}/rough0.json", f"α_1={runs}/fine0.json", f"Same={runs}/rough1.json", f"{runs}/rough2.json"]
    sides = [word for at, row in enumerate(rows) for word in ("--candidate" if at else "--baseline", row)]
    flags = ["--val-annotations", runs / "data/val.json", "--json", "--work-dir"]
    found = json.loads(command("compare", *sides, *flags, tmp_path / "all"))
    assert [arm["name"] for arm in found["arms"]] == ["Rough", "α_1", "Same", "Candidate"]
    alone = json.loads(command("compare", *sides[:4], *flags, tmp_path / "one"))
    corrected, plain = (each["differences"][0]["bbox"]["metrics"]["AP"] for each in (found, alone))
    assert (corrected["p"], corrected["low"]) == (pytest.approx(3 * plain["p"]), plain["low"])
    assert "(Holm)" in (tmp_path / "all/report.md").read_text()

    table = (tmp_path / "all/table.tex").read_text()
    assert r"AP & AP$_{\mathrm{50}}$ & AP$_{\mathrm{75}}$ & AP$_{\mathrm{S}}$" in table
    assert rf"$\alpha$\_1 & {100 * found['arms'][1]['bbox']['AP']:.2f}$\uparrow$ &" in table
    assert "arrow" not in re.search("Same &.*", table)[0] and "textbf" not in table
    assert "difference (p \\textless{} 0.05) from Rough" in table
    for name in ("report.md", "report.html"):  # no row is the headline
        text = (tmp_path / "all" / name).read_text().replace("\\", "")
        for row in ("α_1", "Same", "Candidate"):
            assert all(f"{words}{row} against Rough" in text for words in ("by size: ", "by class: "))
            assert f"{row} against Rough: " in text
    labels = re.findall(r"\\label\{(.*)\}", (tmp_path / "all/report.tex").read_text())
    assert labels[0] == "tab:box-ap" and len(set(labels)) == len(labels)


def test_ap_at_each_iou_falls_and_averages_to_the_ap(report):
    rough = json.loads((report / "report.json").read_text())["arms"][0]["bbox"]
    aps = [rough[f"AP{iou}"] for iou in range(50, 100, 5)]
    assert aps == sorted(aps, reverse=True) and sum(aps) / 10 == pytest.approx(rough["AP"])
    assert all("Box AP at each IoU" in (report / f"report.{kind}").read_text() for kind in ("md", "tex", "html"))


def test_a_row_whose_name_starts_with_an_underscore_is_in_the_legends(runs, tmp_path):
    compare(baseline=f"_old={runs}/rough0.json", candidate=runs / "boxes.json", data=runs / "data", work_dir=tmp_path)
    sources = Page((tmp_path / "report.html").read_text()).sources
    plots = [base64.b64decode(source.partition(",")[2]) for source in sources if "svg" in source[:20]]
    assert [b"_old" in plot for plot in plots if b"Recall" in plot] == [True, True]


def test_finished_comparisons_make_one_table_and_one_plot(runs, report, command, tmp_path):
    other = compare(
        baseline=runs / "rough0.json", candidate=runs / "boxes.json", data=runs / "data", work_dir=tmp_path / "<b>"
    )
    before = (report / "report.html").stat().st_mtime_ns
    found = json.loads(command("compare", report, other.folder, "--work-dir", tmp_path / "both", "--json"))
    assert found["comparisons"]["report"] == json.loads((report / "report.json").read_text())
    page = Page((tmp_path / "both/report.html").read_text())
    assert len(page.sources) == 1 and "<b>: Candidate against Baseline" in page.text
    assert (tmp_path / "both/table.tex").read_text().count("Candidate against Baseline") == 2 + 3  # comments, rows
    assert (report / "report.html").stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("seed_deviation", "image_deviation", "words"),
    [
        (0.002, 0.0, "Any gain in box AP is below 0.2, and any drop below 0.2. Seeds set the width, which is within"),
        (0.02, 0.001, "Seeds set the width: about 84 seeds would give ±0.5."),
        (0.002, 0.01, "Images set the width, and these images can never give ±0.5"),
    ],
)
def test_a_verdict_says_what_is_ruled_out_and_what_sets_the_width(compared, seed_deviation, image_deviation, words):
    signs = np.resize([1, -1], 200)
    gaps = seed_deviation * signs[:10, None] + np.r_[0, image_deviation * signs]
    outcome = copy.copy(compared.outcomes[0])
    outcome.differences = {"bbox": {"AP": difference(0 * gaps, gaps, 1000)}}
    assert words in wording.verdict(compared, outcome)


def test_error_types_tell_loose_boxes_from_duplicates(report):
    rough, fine = (arm["runs"][0] for arm in json.loads((report / "report.json").read_text())["arms"])
    assert rough["error_types"]["bbox"]["Loc"] > 0.01 > fine["error_types"]["bbox"]["Loc"]
    assert max(fine["error_types"]["bbox"], key=fine["error_types"]["bbox"].get) == "Dupe"
    assert fine["operating_point"]["bbox"]["duplicates"] > 0


@pytest.mark.parametrize("last_image", [2, 10])
def test_results_for_some_of_the_images_get_no_verdict_unless_the_user_vouches(runs, command, tmp_path, last_image):
    rows = json.loads((runs / "boxes.json").read_text())
    kept = sorted({row["image_id"] for row in rows})[:last_image]
    part = save(tmp_path / "part.json", [row for row in rows if row["image_id"] in kept])
    sides = ["--baseline", part, "--candidate", runs / "boxes.json", "--val-annotations", runs / "data/val.json"]
    printed = command("compare", *sides, "--work-dir", tmp_path / "out")
    assert f"no verdict, as {part} has no detection on {12 - last_image} of 12 images" in printed
    assert "better" not in printed
    assert "no verdict" not in command("compare", tmp_path / "out", "--whole-split")


def test_frames_of_one_video_widen_the_interval(runs, command, tmp_path):
    truth = json.loads((runs / "data/val.json").read_text())

    def ten_times(rows, key):
        return [row | {key: 10 * row[key] + copy} for row in rows for copy in range(10)]

    truth["images"] = ten_times(truth["images"], "id")
    truth["annotations"] = ten_times(truth["annotations"], "image_id")
    sides = ["--val-annotations", save(tmp_path / "val.json", truth), "--work-dir", tmp_path / "out"]
    for flag, name in (("--baseline", "boxes.json"), ("--candidate", "rough1.json")):
        sides += [flag, save(tmp_path / name, ten_times(json.loads((runs / name).read_text()), "image_id"))]
    frames = json.loads(command("compare", *sides, "--json"))
    videos = json.loads(command("compare", tmp_path / "out", "--group-by", r"\d+", "--json"))
    narrow, wide = (each["differences"][0]["bbox"]["metrics"]["AP"] for each in (frames, videos))
    assert (frames["groups"], videos["groups"]) == (120, 12)
    assert wide["high"] - wide["low"] > 2.5 * (narrow["high"] - narrow["low"])


def test_a_comparison_in_the_first_releases_form_rebuilds(runs, report, command, tmp_path):
    stored = json.loads((report / "comparison.json").read_text())
    del stored["scoring"], stored["remarks"]
    for arm in stored["arms"]:
        arm["runs"] = [{key: run[key] for key in ("seed", "results", "history")} for run in arm["runs"]]
    stored["validation"]["fingerprint"] = first_version(read_dataset(Source(runs / "data/val.json"), masks=True))
    before = save(tmp_path / "comparison.json", stored).read_bytes()
    rebuilt = json.loads(command("compare", tmp_path, "--json"))
    assert rebuilt["differences"] == json.loads((report / "report.json").read_text())["differences"]
    assert (tmp_path / "comparison.json").read_bytes() == before


def test_a_second_command_cannot_work_in_a_folder_that_is_held(report, command):
    with folders.claiming(report):
        assert "Another command" in command("compare", report, refused=True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compare", "Nothing is named"),
        ("compare data", "no finished comparison"),
        ("compare report --seeds 5", "--seeds has no effect"),
        ("compare small_ciou --seeds 0", "from 1 to"),
        ("compare small_ciou --precision 0", "half-width"),
        ("compare small_ciou --max-seeds 9", "without --precision"),
        ("compare small_ciou --precision 1 --max-seeds 2", "from 3 to"),
        ("compare small_ciou --import gone.py", "gone.py cannot be imported"),
        ("compare report report", "named twice"),
        ("compare report data", "no finished comparison"),
        ("compare report data --work-dir report", "choose another --work-dir"),
        ("compare small_ciou --also eiou,", "'' cannot be read"),
        ("compare rough0.json fine0.json", "not a config"),
        ("compare small_ciou small_ciou", "named twice"),
        ("compare small_ciou small_giou --loss-weight 2", "no effect with several configs"),
        ("compare --baseline a=rough0.json --baseline b=rough1.json --candidate fine0.json", "one baseline"),
        ("compare --baseline a=rough0.json --candidate a=fine0.json", "a name of its own"),
        ("compare --baseline rough0.json --candidate fine0.json --data data --group-by (", "--group-by"),
        ("compare small_ciou --loss-weight 1,nan", "above 0"),
        ("compare small_ciou --loss-weight big", "give numbers"),
        ("compare small_ciou --baseline rough0.json --candidate fine0.json", "config has no effect"),
        ("compare --baseline rough* --candidate fine0.json --data data", "as many of each"),
        ("compare --baseline rough0.json --baseline rough0.json --candidate fine[01].json", "one run twice"),
        ("compare --baseline gone.json --candidate fine0.json", "no gone.json"),
        ("compare --baseline data --candidate fine0.json", "no finished run"),
        ("compare --baseline rough0.json --candidate fine0.json", "pass --data or"),
        ("compare --baseline rough0.json --candidate fine0.json --data data --work-dir data", "holds other files"),
        ("demo --seeds 0", "from 1 to"),
        ("tune-nms small_ciou gone.pth", "gone.pth is not a file"),
        ("tune-nms small_ciou boxes.json -o taken.py", "taken.py exists"),
        ("tune-nms mmdet/small_ciou boxes.json -o new.yaml", "end its name in .py"),
        ("tune-nms small_ciou boxes.json --work-dir data", "holds other files"),
        ("detect small_ciou boxes.json boxes.json", "is damaged or not"),
        ("detect small_ciou boxes.json report", "holds no image"),
        ("detect small_ciou boxes.json data/images --score-thr 30", "from 0 to 1"),
    ],
)
def test_a_mistake_gets_one_sentence_and_writes_nothing(runs, report, command, monkeypatch, arguments, words):
    if "small_ciou" in arguments or "demo" in arguments:
        pytest.importorskip("mmdet")
    monkeypatch.chdir(runs)
    before = set(runs.rglob("*"))
    sentence = command(*arguments.split(), refused=True)
    assert words in sentence
    assert "\n" not in sentence
    assert set(runs.rglob("*")) == before
