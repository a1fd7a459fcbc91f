"""Fetching one file over HTTP. A broken transfer is picked up again, also by a later run."""

from __future__ import annotations

import glob
import hashlib
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import requests
from filelock import FileLock

from ciou_plugin.errors import UserError
from ciou_plugin.progress import Bar

SECONDS_TO_ANSWER = 30
PAUSES = (0, 1, 3, 10)  # seconds before each further try, for as long as none brings a byte
MB = 10**6
AS_STORED = {"Accept-Encoding": "identity"}  # or lengths and ranges would count other bytes


@dataclass(frozen=True)
class Remote:
    url: str
    size: int  # 0 where the server does not say
    version: str  # the server's ETag or date, or nothing
    path: Path  # of what has been fetched, named after the version, so that parts of two versions are never joined

    @property
    def fetched(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


def download_file(url: str, path: Path) -> None:
    """`path` appears once it is whole, and is left alone if it exists. Of several processes, one fetches it."""
    if path.exists():
        return
    remedy = "check the address and the network, or download the file yourself and give its path"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")), requests.Session() as session:
        if path.exists():
            return
        remote = ask(session, url, path.with_name(f".{path.name}.part"), remedy)
        fetch(session, remote, f"run this again to resume it, {remedy}")
        if remote.size and remote.fetched != remote.size:
            remote.path.unlink()
            raise UserError(f"{url} is longer than its server says: {remedy}.")
        remote.path.replace(path)


def ask(session: requests.Session, url: str, draft: Path, remedy: str) -> Remote:
    """What the server has. Its parts are kept under a name that starts like `draft`."""
    try:
        answer = session.head(url, headers=AS_STORED, timeout=SECONDS_TO_ANSWER, allow_redirects=True)
        if not answer.ok:  # a signed address answers nothing but GET
            (answer := session.get(url, headers=AS_STORED, timeout=SECONDS_TO_ANSWER, stream=True)).close()
        answer.raise_for_status()
    except requests.RequestException as error:
        raise UserError(f"{url} cannot be reached ({_cause(error)}): {remedy}.") from None
    length, tag = answer.headers.get("Content-Length", ""), answer.headers.get("ETag", "")
    version = tag if tag.startswith('"') else answer.headers.get("Last-Modified", "")  # If-Range takes no weak tag
    path = draft.with_name(f"{draft.name}.{hashlib.sha256(f'{length} {version}'.encode()).hexdigest()[:16]}")
    for outdated in set(draft.parent.glob(f"{glob.escape(draft.name)}.*")) - {path}:
        outdated.unlink()
    return Remote(url, int(length) if length.isdecimal() else 0, version, path)


def _cause(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answers {error.response.status_code} {error.response.reason}"
    return "that is not a web address" if isinstance(error, ValueError) else "the connection failed"


def fetch(session: requests.Session, remote: Remote, remedy: str) -> None:
    """Returns with at least the stated size or, where none is stated, after one unbroken answer."""
    remote.path.parent.mkdir(exist_ok=True)
    pauses, furthest = iter(PAUSES), remote.fetched
    with Bar(f"Downloading {PurePosixPath(urlsplit(remote.url).path).name}") as bar:
        while not 0 < remote.size <= remote.fetched:
            cause = "the server sent too little"
            try:
                _fetch_rest(session, remote, bar)
                if not remote.size:
                    return
            except requests.RequestException as error:
                cause = _cause(error)
            if remote.fetched > furthest:
                pauses, furthest = iter(PAUSES), remote.fetched
            elif (pause := next(pauses, None)) is not None:
                time.sleep(pause)
            else:
                raise UserError(f"The download of {remote.url} stopped ({cause}): {remedy}.")


def _fetch_rest(session: requests.Session, remote: Remote, bar: Bar) -> None:
    headers = dict(AS_STORED)
    if remote.size and (start := remote.fetched):
        headers |= {"Range": f"bytes={start}-"} | ({"If-Range": remote.version} if remote.version else {})
    with session.get(remote.url, headers=headers, stream=True, timeout=SECONDS_TO_ANSWER) as answer:
        answer.raise_for_status()
        with remote.path.open("ab" if answer.status_code == requests.codes.partial_content else "wb") as file:
            for chunk in answer.iter_content(2**16):
                file.write(chunk)
                bar.update(file.tell() // MB, max(remote.size, file.tell()) // MB, "MB")
                if 0 < remote.size < file.tell():  # which the caller refuses
                    break
