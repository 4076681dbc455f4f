"""How commands print tables and other people's text."""

from rich import box
from rich.console import Console
from rich.table import Table


def plain_console(stderr: bool = False) -> Console:
    """Labels and servers' messages are text, never markup."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def new_table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1), show_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    return table
