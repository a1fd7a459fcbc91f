"""Tables of plain text, and how they are written in Markdown and LaTeX. Users' names stay text in both."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # SciPy takes long to load, and every command prints tables
    from ciou_plugin.evaluation.interval import Difference

STOCK, OURS = "stock NMS", "Cluster-NMS"
NOT_DEFINED = "n/a"
MARKS = {"better": "↑", "worse": "↓"}
SYMBOLS = ("alpha", "beta", "gamma", "delta", "lambda", "sigma", "Delta", "uparrow", "downarrow")
LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: "{" + character + "}" for character in "[]*"},  # or they would be arguments of a row's \\
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": "$-$",
        "≤": r"$\leq$",
        **{letter: f"$\\{name}$" for letter, name in zip("αβγδλσΔ↑↓", SYMBOLS, strict=True)},
    }
)


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    @property
    def align(self) -> str:
        """For each column, "l" or "r". Names and words are set left, and figures right."""
        return "l" + "".join("l" if name in ("Verdict", "File", "Detector") else "r" for name in self.header[1:])


def points(fraction: float | None) -> str:
    return NOT_DEFINED if fraction is None else f"{100 * fraction:.2f}"


def signed(fraction: float) -> str:
    return f"{100 * fraction:+.2f}".replace("-", "−")


def interval(difference: Difference) -> str:
    return f"{signed(difference.low)} to {signed(difference.high)}"


def in_words(difference: Difference | None, metric: str) -> str:
    if difference is None:
        return f"too few images to judge {metric}"
    return f"{difference.verdict} in {metric} ({signed(difference.mean)}, 95% interval {interval(difference)})"


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#!]", r"\\\g<0>", one_line(text))


def latex_text(text: str) -> str:
    return one_line(text).translate(LATEX)


def markdown(table: Table) -> str:
    rule = ["---:" if side == "r" else "---" for side in table.align]
    rows = [map(markdown_text, row) for row in (table.header, rule, *table.rows)]
    note = ["", markdown_text(table.note)] if table.note else []
    return "\n".join([f"## {markdown_text(table.title)}", "", *(f"| {' | '.join(row)} |" for row in rows), *note])


def _latex_heading(text: str) -> str:
    """AP50 and APs get their subscripts."""
    metric = re.fullmatch(r"(A[PR])(\d+|[sml])", text)
    return rf"{metric[1]}$_{{\mathrm{{{metric[2].upper()}}}}}$" if metric else latex_text(text)


def latex(table: Table) -> str:
    cells = [map(_latex_heading, table.header), *(map(latex_text, row) for row in table.rows)]
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    label = "-".join(re.findall(r"\w+", re.sub(r", mean ±.*|\(.*\)$", "", table.title).lower(), re.ASCII))
    caption = latex_text(f"{table.title}. {table.note}".strip())
    opening = [r"\begin{table}[tbp]", r"\centering\small", rf"\caption{{{caption}}}", rf"\label{{tab:{label}}}"]
    body = [rf"\begin{{tabular}}{{{table.align}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    shrink_to_fit = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    return "\n".join([*opening, r"\smallskip", shrink_to_fit, *body, r"\end{tabular}}", r"\end{table}"])
