"""Formatting for messages and tables."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """Escapes control characters, so that a user's name or path cannot forge terminal output."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"


def format_table(rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Aligns the first `text_columns` columns to the left, and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
