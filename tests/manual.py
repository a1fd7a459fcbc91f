"""Runs the examples of one page in order, as they are typed: `python -m tests.manual PAGE`, in a prepared folder.

A block that starts with a comment of a file's name is that file. A block that needs a GPU or a download follows the
line `<!-- not run: reason -->`. Only the length of the work is changed: one epoch, and ten points in a simulation.
"""

import re
import subprocess
import sys
from pathlib import Path

import ciou_plugin
from ciou_plugin.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    blocks = re.findall(r"(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))```", page.read_text(encoding="utf-8"))
    assert {language for _, language, _ in blocks} <= {"bash", "python", "yaml", "text"}, page
    return [(language, code) for excuse, language, code in blocks if not excuse and language != "text"]


def run_commands(code):
    """Bash splits each line into words, and this process runs it, which saves importing a host each time."""
    for line in code.replace("\\\n", "").splitlines():
        print("$", line, flush=True)
        words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True).split("\0")[:-1]
        assert words[0] == "ciou", line
        try:
            main(words[1:])
        except SystemExit as stop:
            assert not stop.code, f"{line}: {stop.code}"


def run_page(page):
    names = {"__name__": "example"}
    for language, code in examples(page):
        named, is_config = re.match(r"# (\w+\.(?:py|yaml))\n", code), re.search(r"(?im)^_base_?\b", code)
        if language == "bash":
            run_commands(code)
        elif named or is_config:
            file = Path(named[1] if named else "example.yaml" if language == "yaml" else "example.py")
            file.write_text(code, encoding="utf-8")
            if is_config:
                assert ciou_plugin.load_config(file).checked().detector.final.ours
            elif language == "python":
                subprocess.run([sys.executable, file], check=True)
        else:
            exec(code, names)


def shorten():
    from ciou_plugin.experiments.simulate import run as simulation

    fine_tuned, simulate = ciou_plugin.Config.fine_tuned, simulation.run
    ciou_plugin.Config.fine_tuned = lambda config, weights, epochs, batch: fine_tuned(config, weights, 1, batch)
    simulation.run = lambda points, *others, **keywords: simulate(10, *others, **keywords)


if __name__ == "__main__":
    shorten()
    run_page(Path(sys.argv[1]))
