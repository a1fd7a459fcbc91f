"""Tables of plain text, and how they are written in Markdown and LaTeX. Users' names stay text in both."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ciou_plugin.evaluation.interval import Difference

STOCK, OURS = "stock NMS", "Cluster-NMS"
NOT_DEFINED = "n/a"
DIFFERENCE_COLUMNS = ("Difference", "95% interval", "Verdict")
GREEK = ("alpha", "beta", "gamma", "delta", "lambda", "sigma")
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
        **{letter: f"$\\{name}$" for letter, name in zip("αβγδλσ", GREEK, strict=True)},
    }
)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # "l" or "r" for each column
    grouped: bool = False  # the first cell names a group of rows, and is empty in all but the group's first
    bold: frozenset[tuple[int, int]] = frozenset()  # rows and columns
    note: str = ""

    def groups(self) -> list[tuple[str, list[Sequence[str]]]]:
        """For narrow pages: each group's name, and its rows without that column."""
        starts = [index for index, row in enumerate(self.rows) if row[0]]
        spans = zip(starts, [*starts[1:], None], strict=True)
        return [(self.rows[start][0], [row[1:] for row in self.rows[start:end]]) for start, end in spans]


def points(fraction: float | None) -> str:
    return NOT_DEFINED if fraction is None else f"{100 * fraction:.2f}"


def signed(fraction: float) -> str:
    return f"{100 * fraction:+.2f}".replace("-", "−")


def interval(difference: Difference) -> str:
    return f"{signed(difference.low)} to {signed(difference.high)}"


def difference_cells(difference: Difference | None) -> list[str]:
    if difference is None:
        return [NOT_DEFINED, NOT_DEFINED, "too few images"]
    return [signed(difference.mean), interval(difference), difference.verdict]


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


def _written_rows(table: Table, write: Callable[[str], str], bold: str) -> list[list[str]]:
    """`bold` has a place for the mean, which is the first word of a cell."""

    def cell(text: str, is_bold: bool) -> str:
        mean, space, rest = text.partition(" ")
        return bold.format(write(mean)) + write(space + rest) if is_bold else write(text)

    return [
        [cell(text, (row, column) in table.bold) for column, text in enumerate(cells)]
        for row, cells in enumerate(table.rows)
    ]


def markdown(table: Table) -> str:
    rule = ["---:" if side == "r" else "---" for side in table.align]
    rows = [list(map(markdown_text, table.header)), rule, *_written_rows(table, markdown_text, "**{}**")]
    note = ["", markdown_text(table.note)] if table.note else []
    return "\n".join([f"## {markdown_text(table.title)}", "", *(f"| {' | '.join(row)} |" for row in rows), *note])


def _latex_heading(text: str) -> str:
    """AP50 and APs get their subscripts."""
    metric = re.fullmatch(r"(A[PR])(\d+|[sml])", text)
    return rf"{metric[1]}$_{{\mathrm{{{metric[2].upper()}}}}}$" if metric else latex_text(text)


def latex(table: Table) -> str:
    cells = [list(map(_latex_heading, table.header)), *_written_rows(table, latex_text, r"\textbf{{{}}}")]
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    note = table.note or "The best mean of each column is in bold." * bool(table.bold)
    label = "-".join(re.findall(r"[a-z0-9]+", re.split(r"[,:(]", table.title.lower())[0]))
    opening = [
        r"\begin{table}[tbp]",
        r"\centering\small",
        rf"\caption{{{latex_text(f'{table.title}. {note}'.strip())}}}",
        rf"\label{{tab:{label}}}",
        r"\smallskip",
    ]
    body = [rf"\begin{{tabular}}{{{table.align}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    shrink_to_fit = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    return "\n".join([*opening, shrink_to_fit, *body, r"\end{tabular}}", r"\end{table}"])
