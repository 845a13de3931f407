"""Output of the ranking and fidelity tables and the verdict to a terminal or a pipe."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from errbar.evaluation.results import SCORE_TITLES, Results
from errbar.report.fidelity_table import FidelityRow, format_fidelity_note, format_fidelity_rows
from errbar.report.ranking_table import RankingCell, format_ranking_rows
from errbar.report.verdict import build_verdict

UNBOUNDED_WIDTH = 10_000
MAX_PROSE_WIDTH = 100


def print_results(results: Results, console: Console) -> None:
    """Print `results` untruncated; a narrow `console` gets standard errors on a second line."""
    unbounded = console.options.update(max_width=UNBOUNDED_WIDTH)
    table = _build_table(results, " ")
    if console.is_terminal and console.measure(table, options=unbounded).maximum > console.width:
        table = _build_table(results, "\n")
    prose_width = min(console.width, MAX_PROSE_WIDTH)
    console.width = max(console.width, console.measure(table, options=unbounded).maximum)
    console.print(table)

    note = "One split."
    if (split_count := len(results.splits)) > 1:
        note = f"Means over {split_count} splits ± one standard error."
    if results.settings["own_architecture"]:
        note += " * Selects its own architecture."
    console.print(Text(note, "dim"), end="\n\n")
    if fidelity_rows := format_fidelity_rows(results):
        table = _build_fidelity_table(fidelity_rows)
        console.width = max(console.width, console.measure(table, options=unbounded).maximum)
        console.print(table)
        note = f"Against {results.settings['reference']}. {format_fidelity_note(results)}"
        console.print(Text(note, "dim"), width=prose_width, soft_wrap=not console.is_terminal)
        console.print()
    for topic, text in build_verdict(results).items():
        style = {"Ranking": "bold", "Failures": "red"}.get(topic, "")
        console.print(Text(text, style), width=prose_width, soft_wrap=not console.is_terminal)


def _create_table() -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Method", no_wrap=True)
    return table


def _build_fidelity_table(rows: list[FidelityRow]) -> Table:
    table = _create_table()
    for title in rows[0].cells:
        table.add_column("\n".join(title.rsplit(" ", 1)), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(Text(row.method + row.marker), *row.cells.values())
    return table


def _build_table(results: Results, separator: str) -> Table:
    table = _create_table()
    for name in results.score_names:
        table.add_column(SCORE_TITLES[name].replace(" ", separator), justify="right", no_wrap=True)
    for row in format_ranking_rows(results):
        label = f"{row.rank} {row.method}{'*' * row.has_own_architecture}"
        method = Text(label if separator == " " else label.replace(":", "\n  :"))
        if row.failure:
            table.add_row(method, Text("failed", "red"))
        else:
            cells = (_format_cell(row.cells[name], separator) for name in results.score_names)
            table.add_row(method, *cells)
    return table


def _format_cell(cell: RankingCell, separator: str) -> Text:
    error = f"{separator}± {cell.standard_error}" if cell.standard_error else ""
    return Text.assemble((cell.value, "bold" if cell.is_best else ""), (error, "dim"))
