"""Prints text that is never read as markup, and spells numbers, counts and durations."""

import re
import time
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.panel import Panel
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPED_WIDTH = 200


def plain(text: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text)), style)


def readable(log: str) -> str:
    """A program's output without its colour codes, and each progress bar as it last stood."""
    lines = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", log).removesuffix("\n").split("\n")
    return "\n".join(plain(line.rstrip("\r").rpartition("\r")[2]).plain for line in lines)


class Terminal:
    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
        self.interactive = self.console.is_terminal and not self.console.is_dumb_terminal
        if not self.interactive and not self.console.is_jupyter:
            self.console.width = _PIPED_WIDTH

    def say(self, text: str, style: str = "") -> None:
        # No line breaks are added, so that a command can be copied whole.
        self.console.print(plain(text, style), soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def alert(self, text: str) -> None:
        """A warning that must not be missed."""
        if self.interactive:
            self.console.print(Panel(plain(text, "bold"), border_style="yellow", expand=False))
        else:
            self.say(f"*** WARNING: {text} ***")

    def draw(self, picture: RenderableType) -> None:
        self.console.print(picture)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    least = 100 if value % 1 == 0 else 1e4  # A count needs no decimals.
    return f"{value:,.0f}" if least <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")


def shown_score(metric: str, value: float | None) -> str:
    """As `number`, but a count of parameters has no decimals, however small it is."""
    return f"{value:,.0f}" if metric == "parameters" and value is not None else number(value)


def counted(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def out_of(count: int, planned: int | None, noun: str) -> str:
    return f"{count:,} of {counted(planned, noun)}" if planned else counted(count, noun)


def trials_named(numbers: Iterable[int]) -> str:
    *others, last = map(str, numbers)
    return f"trials {', '.join(others)} and {last}" if others else f"trial {last}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def ago(moment: float | None) -> str:
    if not moment:
        return ""
    minutes = (time.time() - moment) / 60
    if minutes >= 24 * 60:
        return time.strftime("%Y-%m-%d", time.localtime(moment))
    if minutes >= 60:
        return f"{minutes // 60:.0f} h ago"
    return f"{minutes:.0f} min ago" if minutes >= 1 else "just now"


def size(count: float) -> str:
    """A number of bytes, in decimal units."""
    unit = max(0, min(len(str(round(count))) - 1, 12) // 3)
    return f"{count / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"
