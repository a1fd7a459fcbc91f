"""Notes and progress bars."""

import io

import pytest
from rich.console import Console

from ciou_plugin import progress


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        progress, "console", Console(file=io.StringIO(), force_terminal=True, highlight=False, width=99)
    )
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", -1)
    return progress.console.file


def test_a_bar_shows_a_files_name_as_text(terminal):
    with progress.progress_bar("Downloading [/b]a.pth") as show:
        show(1, 2, "MB")
    assert "Downloading [/b]a.pth 1/2 MB" in terminal.getvalue()


def test_a_worker_prints_marked_lines_in_place_of_a_bar(terminal, monkeypatch):
    monkeypatch.setattr(progress, "prefix", "seed 0: ")
    assert list(progress.track("ab", "Testing")) == ["a", "b"]
    assert terminal.getvalue() == "seed 0: Testing 1/2\nseed 0: Testing 2/2\n"
