"""Putting a comparison's report together, and saving it."""

import difflib
from pathlib import Path
from typing import Any

import jinja2

from ciou_plugin.evaluation.findings import Findings, Outcome
from ciou_plugin.files import write_stored, write_text
from ciou_plugin.reporting import plots, tables
from ciou_plugin.reporting.comparison import figures, record, summary, wording
from ciou_plugin.reporting.tables import Table

PAGE, RECORD, PAPER_TABLE = "report.html", "report.json", "table.tex"
LATEX_NEEDS = r"Needs \usepackage{booktabs,graphicx}."


def _config_difference(outcome: Outcome) -> list[str] | None:
    """None where a config is not known."""
    baseline, candidate = outcome.baseline, outcome.candidate
    if baseline.config is None or candidate.config is None:
        return None
    texts = baseline.config.splitlines(), candidate.config.splitlines()
    return list(difflib.unified_diff(*texts, baseline.name, candidate.name, lineterm=""))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(summary=summary, wording=wording, figures=figures, config_difference=_config_difference)


def _write(
    folder: Path, template: str, for_paper: list[Table], title: str, sentences: list[str], notes: list[str], **more: Any
) -> None:
    """The page, and every table that it shows in Markdown and LaTeX too. `more` is for the template."""
    shown: list[Table] = []  # the template adds each table as it lays it out
    more.update(title=title, sentences=sentences, notes=notes, on_page=shown)
    with plots.styled():
        write_text(folder / PAGE, _TEMPLATES.get_template(template).render(more))
    markdown = [
        f"# {tables.markdown_text(title)}",
        "\n".join(f"- {tables.markdown_text(sentence)}" for sentence in sentences),
        *map(tables.markdown_text, notes),
        *map(tables.markdown, shown),
    ]
    write_text(folder / "report.md", "\n\n".join(markdown) + "\n")
    comments = "\n".join(f"% {tables.one_line(line)}" for line in (LATEX_NEEDS, *sentences, *notes))
    for name, chosen in (("report.tex", shown), (PAPER_TABLE, for_paper)):
        write_text(folder / name, "\n\n".join([comments, *map(tables.latex, chosen)]) + "\n")


def write_report(findings: Findings) -> None:
    comparison, folder, found = findings.comparison, findings.folder, record.as_json(findings)
    write_stored(folder / RECORD, found)
    for_paper = [table for each in comparison.iou_types for table in summary.scores_tables(findings, each)]
    sentences, notes = found["verdict"], [*found["warnings"], wording.method(findings)]
    _write(folder, "page.html.jinja", for_paper, comparison.title, sentences, notes, findings=findings)


def write_overview(named: dict[str, Findings], folder: Path) -> None:
    """Several comparisons, as one table and one plot."""
    found = {name: record.as_json(each) for name, each in named.items()}
    write_stored(folder / RECORD, {"comparisons": found})
    sentences = [f"{name} is {each.comparison.title}." for name, each in named.items()]
    notes = [f"{name}: {text}" for name, each in named.items() for text in wording.warnings(each)]
    notes.append("Each comparison has its own seeds and images. The verdicts are not corrected across them.")
    for_paper, title = [summary.overview_table(named)], f"{len(named)} comparisons"
    _write(folder, "overview.html.jinja", for_paper, title, sentences, notes, named=named)
