"""The table that a defence paper prints: a row per purifier, a column per attack, and the worst case last."""

import dataclasses
import re
from collections.abc import Iterator

import pandas as pd

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.gradients import FROM_A_FILE, mode_named
from jaxpure.evaluation.image_scores import WORST_CASE
from jaxpure.report.attack_checks import FAILED_NOTE, failure_mark
from jaxpure.report.text import MISSING, Display, count_of, counted_range, escaped, short_names, threat
from jaxpure.runs.records import Tables

_LONGEST_HEADING, _LONGEST_NAME = 16, 18
_MOST_COLUMNS = 6
"""The most columns of numbers that stay legible in one column of a paper."""
_SCORED_BY = {
    "mean": "the mean over {}",
    "majority": "the vote of {}",
    "worst": "the worst of {}",
    "ensemble": "the mean logits of {}",
}


def _breakable(text: str) -> str:
    return r"\allowbreak{}".join(map(escaped, re.split(r"(?<=[:/_])", text)))


@dataclasses.dataclass(frozen=True)
class ColumnTable(Display):
    """A table whose LaTeX fits within `\\columnwidth`. A row with only its first cell filled is a heading."""

    def _tabular(self, columns: list[int]) -> Iterator[str]:
        def stacked(heading: str) -> str:
            lines = re.split(r" (?=\(|case)|(?<=\w{6}-)", heading)
            return r"\shortstack[r]{" + r"\\".join(rf"\strut {escaped(line)}" for line in lines) + "}"

        has_long_name = any(len(name) > _LONGEST_NAME for name, *cells in self.rows if any(cells))
        first = rf"p{{{max(0.35, 1 - 0.14 * len(columns)):.2f}\columnwidth}}" if has_long_name else "l"
        yield r"\resizebox{\ifdim\width>\columnwidth\columnwidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{@{{}}{first}{'r' * len(columns)}@{{}}}}"
        yield r"\toprule"
        yield " & ".join([escaped(self.header[0]), *(stacked(self.header[column]) for column in columns)]) + r" \\"
        for index, row in enumerate(self.rows):
            is_heading = not any(row[1:])
            yield from [r"\midrule"] if is_heading or not index else []
            if is_heading:
                yield rf"\multicolumn{{{len(columns) + 1}}}{{@{{}}l}}{{\emph{{{escaped(row[0])}}}}} \\"
            else:
                name = rf"\raggedright {_breakable(row[0])}" if has_long_name else "{}" + escaped(row[0])
                yield " & ".join([name, *(escaped(row[column]) for column in columns)]) + r" \\"
        yield r"\bottomrule"
        yield r"\end{tabular}}\par\smallskip"

    def latex(self) -> str:
        """The table in LaTeX, for booktabs and graphicx. Too many columns continue in further blocks below."""
        columns = list(range(1, len(self.header)))
        blocks = -(-len(columns) // _MOST_COLUMNS)
        per_block = -(-len(columns) // blocks)
        lines = [f"% {escaped(self.title)}", "% Needs booktabs and graphicx."]
        lines.append(r"\begingroup\footnotesize\centering\setlength{\tabcolsep}{3pt}")
        for start in range(0, len(columns), per_block):
            lines += self._tabular(columns[start : start + per_block])
        notes = " ".join(map(_breakable, self.footnotes))
        return "\n".join([*lines, rf"\parbox{{\columnwidth}}{{\scriptsize\raggedright {notes}}}\par\endgroup", ""])


def unseen_purifiers(table: pd.DataFrame) -> list[str]:
    """The purifiers in `evaluate_paper` that no adaptive attack was run against."""
    attacks = table[(table.attack != WORST_CASE) & (table.purifier != "none")]
    is_seen = attacks.gradient.map(lambda name: mode_named(name).adaptive).groupby(attacks.purifier, sort=False).any()
    return [name for name, seen in is_seen.items() if not seen]


def _headings(attacks: list[tuple[str, str]]) -> tuple[list[str], list[str]]:
    """A column heading for each attack, and the notes that spell out the names that are too long for a heading."""
    long_names = dict.fromkeys(name for name, _ in attacks if len(name) > _LONGEST_HEADING)
    short = {name: f"attack {number}" for number, name in enumerate(long_names, 1)}
    headings = []
    for name, gradient in attacks:
        has_one_mode = gradient == FROM_A_FILE or (name in ATTACKS and ATTACKS[name].gradient)
        headings.append(short.get(name, name) + ("" if has_one_mode else f" ({gradient})"))
    return headings, [f"{heading.capitalize()} is {name}." for name, heading in short.items()]


def _cell(rows: pd.DataFrame, side: str) -> str:
    if rows.empty:
        return MISSING
    row = rows.loc[rows.images.idxmax()]
    spread = f"±{100 * row[f'{side}_sd']:.1f}" if row.seeds > 1 else ""
    return f"{100 * row[side]:.1f}{spread}{failure_mark(row) if side == 'robust' else ''}"


def paper_table(tables: Tables) -> ColumnTable:
    """Tabulate each purifier's clean and robust accuracies, with a block of rows for each budget."""
    table, first = tables["evaluate_paper"], tables["evaluate"].iloc[0]
    attacks = [key for key, _ in table.groupby(["attack", "gradient"], sort=False) if key[0] != WORST_CASE]
    short = short_names(table.purifier)
    (headings, spelt_out), unseen, rows = _headings(attacks), unseen_purifiers(table), []
    for budget, at_budget in table.groupby("budget"):
        if table.budget.nunique() > 1:
            rows.append([threat(first.norm, budget), *[""] * (len(attacks) + 2)])
        for name, own in at_budget.groupby("purifier", sort=False):
            columns = (own[(own.attack == a) & (own.gradient == g)] for a, g in [*attacks, (WORST_CASE, "all")])
            robust = [_cell(each, "robust") for each in columns]
            rows.append([short[name] + "†" * (name in unseen), _cell(own, "clean"), *robust])

    images = counted_range(table.images)
    draws = tables["evaluate"].draws
    scoring = _SCORED_BY[table.scoring.iloc[0]].format(count_of(draws.max(), "draw"))
    half_width = pd.concat([table.robust_high - table.robust, table.robust - table.robust_low]).max()
    notes = [f"Per cent of {images}, by {scoring}."]
    notes += ["A purifier without noise takes one draw."] if draws.nunique() > 1 else []
    notes += [f"95% intervals reach up to {100 * half_width:.1f} points from a value."] if pd.notna(half_width) else []
    notes += ["± is the standard deviation over seeds."] if table.seeds.max() > 1 else []
    if "target" in first:
        notes.append(f"Every attack aims at class {first.target}; one without a target may leave less.")
    notes += ["† No attack of this run saw the purifier, so this is no robust accuracy."] if unseen else []
    notes += [FAILED_NOTE] if table.failed_checks.any() else []
    title = "Accuracy under attack" + ("" if table.budget.nunique() > 1 else f" at {threat(first.norm, first.budget)}")
    return ColumnTable("evaluate_paper", title, ["purifier", "clean", *headings, "worst case"], rows, notes + spelt_out)
