"""Putting a comparison's report together, and saving it."""

from __future__ import annotations

import difflib
from pathlib import Path

import jinja2

from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.files import write_json, write_text
from ciou_plugin.reporting import plots, tables
from ciou_plugin.reporting.comparison import figures, record, summary, wording

PAGE, PAPER_TABLE = "report.html", "table.tex"


def _config_difference(findings: Findings, contrast: Contrast) -> list[str] | None:
    """None where a config is not known."""
    baseline, candidate = findings.sides(contrast)
    if baseline.config is None or candidate.config is None:
        return None
    texts = baseline.config.splitlines(), candidate.config.splitlines()
    return list(difflib.unified_diff(*texts, baseline.name, candidate.name, lineterm=""))


def _html(findings: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with plots.styled():
        return environment.get_template("page.html.jinja").render(
            findings=findings,
            comparison=findings.comparison,
            iou_types=findings.comparison.iou_types,
            headline=findings.comparison.contrasts[0],
            summary=summary,
            wording=wording,
            figures=figures,
            config_difference=_config_difference,
        )


def _latex(findings: Findings, shown: list[tables.Table]) -> str:
    comments = [r"Needs \usepackage{booktabs,graphicx}.", *wording.warnings(findings), wording.method(findings)]
    return "\n\n".join(["\n".join(f"% {tables.one_line(line)}" for line in comments), *map(tables.latex, shown)]) + "\n"


def write_report(findings: Findings) -> None:
    folder, comparison = findings.folder, findings.comparison
    for_paper = [table for iou_type in comparison.iou_types for table in summary.scores_tables(findings, iou_type)]
    further = [table for iou_type in comparison.iou_types for table in summary.further_tables(findings, iou_type)]
    sentences = map(tables.markdown_text, [*wording.headlines(findings), *wording.warnings(findings)])
    markdown = [
        f"# {tables.markdown_text(comparison.title)}",
        "\n".join(f"- {sentence}" for sentence in sentences),
        wording.method(findings),
        *map(tables.markdown, for_paper + further),
    ]
    write_json(folder / "report.json", record.as_json(findings))
    write_text(folder / "report.md", "\n\n".join(markdown) + "\n")
    write_text(folder / "report.tex", _latex(findings, for_paper + further))
    write_text(folder / PAPER_TABLE, _latex(findings, for_paper))
    write_text(folder / PAGE, _html(findings))
