"""Prints text and tables, and formats counts, paths and durations."""

import sys
from collections.abc import Iterable
from pathlib import Path

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.measure import Measurement
from rich.table import Column, Table
from rich.text import Text

# Markup is off, because the text contains users' names and values.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_line(text: str = "", style: str | None = None) -> None:
    """Print `text` in a Rich `style`, such as "bold", without wrapping it."""
    console.print(text, style=style)


def print_raw(text: str) -> None:
    """Write `text` and a newline to `sys.stdout`, bypassing Rich, as for JSON or a path."""
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


def print_paragraph(text: str) -> None:
    """Print a long `text`. It is wrapped only if the output is a terminal."""
    console.print(text, soft_wrap=not console.is_terminal)


def create_table(headers: Iterable[str]) -> Table:
    return Table(*(Column(Text(name)) for name in headers), box=SIMPLE_HEAD, pad_edge=False)


def print_table(table: Table) -> None:
    """Print `table` at its full width, because fitting it to the terminal would truncate cells."""
    table.width = Measurement.get(console, console.options.update_width(10_000), table).maximum
    console.print(table, crop=False)


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural: "1 trial", "1,200 trials"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, else unchanged."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def format_duration(seconds: float) -> str:
    """Return `seconds` in its two largest units: "2h 5m", "3m 20s" or "45s"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {seconds}s" if minutes else f"{seconds}s"
