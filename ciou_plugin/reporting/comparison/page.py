"""Putting a comparison's report together, and saving it."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.files import write_json, write_text
from ciou_plugin.reporting import plots, tables
from ciou_plugin.reporting.comparison import figures, record, summary, wording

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


def _write(
    folder: Path,
    template: str,
    title: str,
    sentences: list[str],
    notes: list[str],
    for_paper: list[tables.Table],
    further: Sequence[tables.Table] = (),
    **values: Any,
) -> None:
    """The page, and the same tables in Markdown and LaTeX. The template also gets the `values`."""
    every = [*for_paper, *further]
    markdown = [
        f"# {tables.markdown_text(title)}",
        "\n".join(f"- {tables.markdown_text(sentence)}" for sentence in sentences),
        *map(tables.markdown_text, notes),
        *map(tables.markdown, every),
    ]
    write_text(folder / "report.md", "\n\n".join(markdown) + "\n")
    comments = "\n".join(f"% {tables.one_line(line)}" for line in (LATEX_NEEDS, *sentences, *notes))
    for name, shown in (("report.tex", every), (PAPER_TABLE, for_paper)):
        write_text(folder / name, "\n\n".join([comments, *map(tables.latex, shown)]) + "\n")
    with plots.styled():
        page = _TEMPLATES.get_template(template).render(title=title, sentences=sentences, notes=notes, **values)
    write_text(folder / PAGE, page)


def write_report(findings: Findings) -> None:
    comparison = findings.comparison
    write_json(findings.folder / "report.json", record.as_json(findings))
    for_paper = [table for iou_type in comparison.iou_types for table in summary.scores_tables(findings, iou_type)]
    further = [table for iou_type in comparison.iou_types for table in summary.further_tables(findings, iou_type)]
    sentences, notes = wording.verdicts(findings), [*wording.warnings(findings), wording.method(findings)]
    further += summary.training_tables(findings)
    _write(
        findings.folder, "page.html.jinja", comparison.title, sentences, notes, for_paper, further, findings=findings
    )


def write_overview(named: dict[str, Findings], folder: Path) -> None:
    """Several comparisons, as one table and one plot."""
    write_json(folder / "report.json", record.overview(named))
    sentences = [f"{name} is {each.comparison.title}." for name, each in named.items()]
    notes = [f"{name}: {text}" for name, each in named.items() for text in wording.warnings(each)]
    notes.append("Each comparison has its own seeds and images. The verdicts are not corrected across them.")
    title = f"{len(named)} comparisons"
    _write(folder, "overview.html.jinja", title, sentences, notes, [summary.overview_table(named)], named=named)
