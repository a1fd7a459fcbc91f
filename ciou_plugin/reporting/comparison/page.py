"""Putting a comparison's report together, and saving it."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import Any

import jinja2

from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.files import write_json, write_text
from ciou_plugin.reporting import plots, tables
from ciou_plugin.reporting.comparison import figures, record, summary, wording
from ciou_plugin.reporting.tables import Table

PAGE, PAPER_TABLE = "report.html", "table.tex"
LATEX_NEEDS = r"Needs \usepackage{booktabs,graphicx}."


def _config_difference(findings: Findings, contrast: Contrast) -> list[str] | None:
    """None where a config is not known."""
    baseline, candidate = findings.sides(contrast)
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


def _write(folder: Path, template: str, for_paper: list[Table], further: list[Table], **values: Any) -> None:
    """The page, and the same tables in Markdown and LaTeX. `values` has a title, sentences and notes."""
    every, sentences, notes = for_paper + further, values["sentences"], values["notes"]
    markdown = [
        f"# {tables.markdown_text(values['title'])}",
        "\n".join(f"- {tables.markdown_text(sentence)}" for sentence in sentences),
        *map(tables.markdown_text, notes),
        *map(tables.markdown, every),
    ]
    write_text(folder / "report.md", "\n\n".join(markdown) + "\n")
    comments = "\n".join(f"% {tables.one_line(line)}" for line in (LATEX_NEEDS, *sentences, *notes))
    for name, shown in (("report.tex", every), (PAPER_TABLE, for_paper)):
        write_text(folder / name, "\n\n".join([comments, *map(tables.latex, shown)]) + "\n")
    with plots.styled():
        write_text(folder / PAGE, _TEMPLATES.get_template(template).render(values))


def write_report(findings: Findings) -> None:
    comparison = findings.comparison
    write_json(findings.folder / "report.json", record.as_json(findings))
    for_paper = [table for iou_type in comparison.iou_types for table in summary.scores_tables(findings, iou_type)]
    further = [table for iou_type in comparison.iou_types for table in summary.further_tables(findings, iou_type)]
    further += summary.training_tables(findings)
    notes = [*wording.warnings(findings), wording.method(findings)]
    words = {"title": comparison.title, "sentences": wording.verdicts(findings), "notes": notes}
    _write(findings.folder, "page.html.jinja", for_paper, further, findings=findings, **words)


def write_overview(named: dict[str, Findings], folder: Path) -> None:
    """Several comparisons, as one table and one plot."""
    write_json(folder / "report.json", record.overview(named))
    sentences = [f"{name} is {each.comparison.title}." for name, each in named.items()]
    notes = [f"{name}: {text}" for name, each in named.items() for text in wording.warnings(each)]
    notes.append("Each comparison has its own seeds and images. The verdicts are not corrected across them.")
    words = {"title": f"{len(named)} comparisons", "sentences": sentences, "notes": notes}
    _write(folder, "overview.html.jinja", [summary.overview_table(named)], [], named=named, **words)
