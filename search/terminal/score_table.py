"""Prints a table of test scores."""

from rich.text import Text

from search.outputs.score_formats import Layout
from search.terminal.console import create_table, print_paragraph, print_table


def print_scores(layout: Layout) -> None:
    """Print the scores over all patients. The rows of each group are only in the saved files."""
    table = create_table(layout.header[1:])
    for _, *cells in layout.overall:
        table.add_row(*map(Text, cells))
    print_table(table)
    has_groups = len(layout.rows) > len(layout.overall)
    groups = ["The test table's files also have each group."] if has_groups else []
    print_paragraph(" ".join([*layout.notes, *groups]))
