"""Finding files, reading and writing video, and the files of `detect`. None of it needs a host."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from ciou_plugin.data.records import Detections
from ciou_plugin.engine import writers
from ciou_plugin.engine.frames import Frame, find_files, read_frames
from tests.engine.videos import write_video

FOUND = Detections(np.float32([[-10, 10, 40, 30], [90, 0, 99, 9]]), np.float32([0.9, 0.5]), np.array([1, 0]))
PIXELS = np.zeros((40, 80, 3), np.uint8)


def frames_of(*paths):
    skipped = []
    return list(read_frames(find_files(paths, skipped.append), skipped.append)), list(map(str, skipped))


def test_folders_are_searched_once_and_every_file_gets_a_name_of_its_own(tmp_path):
    names = ["a.jpg", "a.png", "b.1.JPG", "in/a.jpg", "in/deep/7.png", ".hidden/c.jpg", "._d.jpg", "work_dirs/e.jpg"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(tmp_path / name)
    (tmp_path / "in" / "loop").symlink_to(tmp_path)
    (tmp_path / "empty.png").touch()
    frames, [skipped] = frames_of(tmp_path, tmp_path / "in", tmp_path / "a.jpg")
    assert [frame.name for frame in frames] == ["a.jpg", "a.png", "b.1", "in/a", "in/deep/7"]
    assert len({frame.image_id for frame in frames}) == 5 and "empty.png" in skipped
    assert [frame.image_id for frame in frames_of(tmp_path / "in" / "deep")[0]] == [7]


def test_a_file_counts_once_however_it_is_spelt_and_a_named_broken_link_is_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("a.jpg")
    (tmp_path / "gone.jpg").symlink_to("nowhere.jpg")
    [frame], [skipped] = frames_of("a.jpg", tmp_path / "a.jpg", f"../{tmp_path.name}/a.jpg", "gone.jpg")
    assert frame.name == "a" and "gone.jpg" in skipped


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    classes, frame = ["=1+1", 'a,"b"\nü'], Frame("@x\udcff.jpg", None, 1, "x", PIXELS)
    with writers.csv_results(tmp_path / "a.csv", classes) as a, writers.class_counts(tmp_path / "b.csv", classes) as b:
        a(frame, FOUND), b(frame, FOUND), b(frame._replace(file="007", number=0), FOUND.select(FOUND.scores > 1))

    def rows(name):
        with (tmp_path / name).open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))

    name = "'@x\\udcff.jpg"
    assert rows("a.csv")[1:] == [[name, "", classes[1], 0.9, -10, 10, 40, 30], [name, "", "'=1+1", 0.5, 90, 0, 99, 9]]
    assert rows("b.csv") == [["file", "frame", "'=1+1", classes[1]], [name, "", 1, 1], ["007", 0, 0, 0]]


def test_yolo_labels_lie_within_the_image_and_are_empty_where_nothing_is_found(tmp_path):
    with writers.yolo_labels(tmp_path, ["a", "b\nc"]) as write:
        write(Frame("x.jpg", None, 1, "in/x", PIXELS), FOUND)
        write(Frame("v.mp4", 3, 1, "v", PIXELS), FOUND.select(FOUND.scores > 1))
    assert (tmp_path / "in/x.txt").read_text() == "1 0.250000 0.500000 0.500000 0.500000\n"
    assert (tmp_path / "v_000003.txt").read_text() == "" and (tmp_path / "classes.txt").read_text() == "a\nb c\n"


def test_results_with_no_detections_are_valid_json(tmp_path):
    with writers.coco_results(tmp_path / "found.json", ["a"]):
        pass
    assert json.loads((tmp_path / "found.json").read_bytes()) == []


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_the_drawn_copy_has_every_frame_at_the_same_rate(tmp_path, suffix):
    av = pytest.importorskip("av")
    write_video(tmp_path / f"clip{suffix}", [np.full((34, 70, 3), (40 * step, 0, 0), np.uint8) for step in range(5)])
    frames, _ = frames_of(tmp_path)
    with writers.pictures(tmp_path / "out", ["a", "b"]) as draw:
        [path] = {draw(frame, {"": FOUND}) for frame in frames}
    assert [frame.pixels[0, 0, 0] for frame in frames_of(path)[0]] == pytest.approx([0, 40, 80, 120, 160], abs=6)
    with av.open(str(path)) as copy:
        assert copy.streams.video[0].average_rate == 12


def test_a_phones_video_is_read_upright(tmp_path):
    pytest.importorskip("av")
    pixels = PIXELS.copy()
    pixels[:20, :20] = 255
    write_video(tmp_path / "clip.mp4", [pixels])
    data, one = (tmp_path / "clip.mp4").read_bytes(), 0x10000
    upright, clockwise = (np.array([a, b, 0, -b, a], ">i4").tobytes() for a, b in ((one, 0), (0, one)))
    (tmp_path / "clip.mp4").write_bytes(clockwise.join(data.rsplit(upright, 1)))  # the track's display matrix
    [frame], _ = frames_of(tmp_path)
    assert frame.pixels.shape == (80, 40, 3) and frame.pixels[5, -5, 0] > 200


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_a_video_that_breaks_off_gives_its_first_frames_and_is_named(tmp_path, suffix):
    pytest.importorskip("av")
    path = tmp_path / f"clip{suffix}"
    write_video(path, np.random.default_rng(0).integers(0, 255, (60, 64, 64, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, [skipped] = frames_of(path)
    assert 10 < len(frames) < 40 and str(path) in skipped
