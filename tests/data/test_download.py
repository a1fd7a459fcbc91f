"""Every test names a server of its own on loopback."""

import io
import json
import random
import shutil
import threading
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from filelock import FileLock

from ciou_plugin.data import download as downloads
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.download import download
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.errors import UserError
from tests.data.samples import paint, sample

VAL = "/zips/val2017.zip"
RESUMED = [f"bytes={2**17 - back}-" for back in (1, 2, 3)]  # each try asks for its last byte again


def zipped(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, data in files.items():
            writer.writestr(name, data)
    return archive.getvalue()


def large(seed):
    return {"val2017/large.jpg": random.Random(seed).randbytes(500_000)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body, server = self.answer(), self.server
        if self.path == VAL:
            server.ranges.append(self.headers["Range"])
            body = body[: server.cuts.pop(0) if server.cuts else None]
        self.wfile.write(body)

    def answer(self):
        if self.path not in self.server.files:
            self.send_error(404)
            return b""
        body = self.server.files[self.path]
        tag = f'"{zlib.crc32(body)}"'
        partial = self.server.resumes and self.headers["Range"] and self.headers["If-Range"] == tag
        body = body[int(self.headers["Range"][len("bytes=") : -1]) :] if partial else body
        self.send_response(206 if partial else 200)
        self.send_header("ETag", tag)
        if self.server.lengths:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`cuts` holds, for each request for the validation images, after how many bytes the line breaks."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.cuts, server.ranges, server.resumes = f"http://127.0.0.1:{server.server_port}", [], [], True
    server.lengths = True
    labels = {f"annotations/instances_{split}2017.json": json.dumps(sample(["a.jpg"])) for split in ("train", "val")}
    server.files = {"/annotations/annotations_trainval2017.zip": zipped(labels)}
    for name in ("train2017", "val2017"):
        picture = paint(tmp_path / f"{name}.jpg").read_bytes()
        server.files[f"/zips/{name}.zip"] = zipped({f"{name}/": "", f"{name}/a.jpg": picture})
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def test_the_command_gets_the_small_part_and_then_only_the_rest(ciou, server, tmp_path):
    folder = tmp_path / "data/coco"
    ciou("data", "download", "--split", "val", "--mirror", server.url, cwd=tmp_path)
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["annotations", "val2017"]
    ciou("data", "download", folder, "--mirror", server.url)
    assert server.ranges == [None]
    for split in ("train", "val"):
        assert read_dataset(find_split(DataSpec(folder), split)).images[0].path == folder / f"{split}2017/a.jpg"
    assert not (folder / ".download").exists()


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_line_is_picked_up_again(server, tmp_path, resumes):
    server.files[VAL], server.cuts, server.resumes = zipped(large(0)), [2**17, 2**17], resumes
    download(tmp_path, ["val"], server.url)
    assert (tmp_path / "val2017/large.jpg").read_bytes() == large(0)["val2017/large.jpg"]
    assert server.ranges == [None, f"bytes={2**17 - 1}-", f"bytes={2**18 - 2 if resumes else 2**17 - 1}-"]


@pytest.mark.parametrize("seed", [0, 1], ids=["same file", "changed file"])
def test_a_later_run_resumes_unless_the_file_has_changed(server, tmp_path, seed):
    server.files[VAL], server.cuts = zipped(large(0)), [2**17, 1, 1]
    with pytest.raises(UserError, match="run this again to resume"):
        download(tmp_path, ["val"], server.url)
    assert not (tmp_path / "val2017").exists()
    server.files[VAL] = zipped(large(seed))
    download(tmp_path, ["val"], server.url)
    assert server.ranges[-1] in RESUMED
    assert (tmp_path / "val2017/large.jpg").read_bytes() == large(seed)["val2017/large.jpg"]


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (zipped({"val2017/a.jpg": "good", "val2017/b.jpg": "whole"}).replace(b"whole", b"wh0le"), "Bad CRC-32"),
        (b"<html>Sign in to this network</html>", "not a zip file"),
        (zipped({"other/a.jpg": ""}), "holds no val2017"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsound_archive_leaves_nothing_behind(server, tmp_path, archive, message):
    server.files[VAL] = archive
    with pytest.raises(UserError, match=message):
        download(tmp_path / "coco", ["val"], server.url)
    left = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert {name for name in left if ".lock" not in name} == {"train2017.jpg", "val2017.jpg", "instances_val2017.json"}


def test_an_archive_writes_nothing_outside_its_folder(server, tmp_path):
    server.files[VAL] = zipped({"val2017/a.jpg": "", "val2017/../../../../stray.jpg": ""})
    download(tmp_path / "coco", ["val"], server.url)
    assert list(tmp_path.rglob("stray.jpg")) == [tmp_path / "coco/val2017/stray.jpg"]


def test_too_little_disk_is_noticed_before_the_download(server, tmp_path, monkeypatch):
    server.files[VAL] = zipped(large(0))
    usage = shutil.disk_usage(tmp_path)._replace(free=900_000)  # enough for the archive, but not beside its contents
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(UserError, match="GB are needed"):
        download(tmp_path, ["val"], server.url)
    assert not list(tmp_path.rglob("*.part"))


def test_files_that_are_there_stay_as_they_are(server, tmp_path):
    own = tmp_path / "annotations/instances_val2017.json"
    own.parent.mkdir()
    own.write_text("edited")
    download(tmp_path, ["val", "train"], server.url)
    assert own.read_text() == "edited"
    assert (tmp_path / "annotations/instances_train2017.json").exists()


def test_a_wrong_mirror_and_a_second_download_get_a_sentence(server, tmp_path):
    with pytest.raises(UserError, match="404"):
        download(tmp_path, ["val"], f"{server.url}/elsewhere")
    with FileLock(tmp_path / ".download.lock"), pytest.raises(UserError, match="Another download"):
        download(tmp_path, ["val"], server.url)


@pytest.mark.parametrize("lengths", [True, False])
def test_one_file_is_fetched_once_however_many_ask(server, tmp_path, lengths):
    server.lengths, path = lengths, tmp_path / "new/file[1].pth"
    with ThreadPoolExecutor() as pool:
        list(pool.map(downloads.download_file, [server.url + VAL] * 3, [path] * 3))
    assert (path.read_bytes(), len(server.ranges)) == (server.files[VAL], 1)


def test_one_file_appears_only_when_it_is_whole(server, tmp_path):
    server.files[VAL], server.cuts, path = zipped(large(0)), [2**17, 1, 1], tmp_path / "file.pth"
    for address, message in ((VAL, "run this again to resume"), ("/nothing", "404.*download the file yourself")):
        with pytest.raises(UserError, match=message):
            downloads.download_file(server.url + address, path)
    assert not path.exists()
    downloads.download_file(server.url + VAL, path)
    assert path.read_bytes() == server.files[VAL] and server.ranges[-1] in RESUMED
