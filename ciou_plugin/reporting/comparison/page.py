"""Putting a comparison's report together, and saving it."""

from __future__ import annotations

import difflib
from pathlib import Path

import jinja2

from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.files import write_json, write_text
from ciou_plugin.reporting import plots, tables
from ciou_plugin.reporting.comparison import figures, summary

PAGE = "report.html"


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
            kinds=findings.comparison.iou_types,
            headline=findings.comparison.contrasts[0],
            summary=summary,
            figures=figures,
            config_difference=_config_difference,
        )


def write_report(findings: Findings) -> None:
    folder, comparison = findings.folder, findings.comparison
    every_table = [
        table
        for kind in comparison.iou_types
        for table in (
            summary.differences_table(findings, kind),
            summary.scores_table(findings, kind),
            summary.seeds_table(findings, kind),
            *summary.breakdown_tables(findings, comparison.contrasts[0], kind),
        )
    ]
    verdicts = "\n".join(f"- {tables.markdown_text(sentence)}" for sentence in summary.verdicts(findings))
    markdown = [f"# {tables.markdown_text(comparison.title)}", verdicts, summary.coverage(findings)]
    latex = [
        rf"% Needs \usepackage{{booktabs,graphicx}}. {summary.coverage(findings)}",
        *map(tables.latex, every_table),
    ]
    write_json(folder / "report.json", summary.as_json(findings))
    write_text(folder / "report.md", "\n\n".join([*markdown, *map(tables.markdown, every_table)]) + "\n")
    write_text(folder / "report.tex", "\n\n".join(latex) + "\n")
    write_text(folder / PAGE, _html(findings))
