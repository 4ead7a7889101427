"""The terminal, and the tables drawn in it. No name or label is taken for markup."""

import re
from collections.abc import Mapping

from rich import box
from rich.console import Console, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from tuneyard.core.domains import show
from tuneyard.search.state import SearchState
from tuneyard.store.results import standings, trial_status

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPED_WIDTH = 200


def plain(text: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text)), style)


class Terminal:
    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
        self.interactive = self.console.is_terminal and not self.console.is_dumb_terminal
        if not self.interactive and not self.console.is_jupyter:
            self.console.width = _PIPED_WIDTH

    def say(self, text: str, style: str = "") -> None:
        # Never broken by us, so that a command can be copied whole.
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


_STYLES = {"running": "cyan", "pruned": "dim", "diverged": "red", "failed": "red"}


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def settings(config: Mapping[str, object], names: list[str]) -> str:
    return ", ".join(f"{name} {show(config[name])}" for name in names if name in config)


def new_table(*headings: str, left: int = 0) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(
            plain(heading), justify="left" if index < left else "right", overflow="fold"
        )
    return table


def leaderboard(state: SearchState, running: bool, limit: int) -> Table:
    spec, trials = state.spec, standings(state)
    table = new_table("trial", "state", spec.metric, "best epoch", *spec.searched, left=2)
    for trial in trials[:limit]:
        status = trial_status(state, trial, running)
        cells = [
            trial.number,
            status,
            number(trial.best_score if trial.can_win else None),
            f"{trial.best_epoch} of {trial.epoch}" if trial.can_win else "-",
            *(show(trial.config[name]) for name in spec.searched),
        ]
        style = "bold" if trial is trials[0] and trial.can_win else _STYLES.get(status)
        table.add_row(*map(plain, cells), style=style)
    if len(trials) > limit:
        table.caption, table.caption_justify = f"and {len(trials) - limit} more", "left"
    return table


def scores(state: SearchState) -> Table | None:
    """The winner beside each baseline, on validation and on test rows."""
    if not (export := state.export) or not (winner := state.winner) or not export.baselines:
        return None
    val = winner.best_metrics
    models = {"winner": {"val": val, "test": export.test or {}}} | export.baselines
    splits = {"val": "validation", "test": "test"} if export.test else {"val": "validation"}
    names = [name for name in val if name.startswith("val_")]
    # A mean over targets in different units says little, so each target is shown instead.
    per_target = any(
        f"{name}/" in other for name in export.test or () for other in export.test or ()
    )
    if per_target:
        means = {name.partition("/")[0] for name in names if "/" in name} - {state.spec.metric}
        names = [name for name in names if name not in means]

    table = new_table("", "", *models, left=2)
    for split, title in splits.items():
        keys = names if split == "val" else [name.removeprefix("val_") for name in names]
        keys = [key for key in keys if key in models["winner"][split]]
        for index, key in enumerate(keys):
            values = [number(model.get(split, {}).get(key)) for model in models.values()]
            cells = ["" if index else title, key.removeprefix("val_"), *values]
            table.add_row(*map(plain, cells))
    return table
