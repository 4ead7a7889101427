"""The report's tables, advice and plots, laid out for the app."""

import pandas as pd
import streamlit as st

from tuneyard.analysis import scores
from tuneyard.analysis.advice import advise
from tuneyard.analysis.plotting import CONFIG, Chart
from tuneyard.analysis.review import Review
from tuneyard.app import searches
from tuneyard.app.searches import Search
from tuneyard.app.views.text import note, say, shell, table
from tuneyard.console.tables import counted
from tuneyard.params import is_number

_WIDE = ("parallel", "finalists")
_ROW_STYLES = {
    "winner": "background-color: #fdf1ea",
    "running": "color: #3567b1",
    "pruned": "color: #7b8594",
    "failed": "color: #b3261e",
    "diverged": "color: #b3261e",
}


def tables(search: Search, review: Review) -> None:
    _small_table("Finalists, on fresh seeds", scores.finalists(review))
    if (board := scores.leaderboard(review)).rows:
        if review.confirmation:
            say("The search's trials", "ty-heading")
        _leaderboard(board)
    else:
        note("No trial has started yet.")
    if failed := [trial for trial in review.state.trials.values() if trial.ending == "failed"]:
        with st.expander(f"{counted(len(failed), 'trial')} failed. The error of the first"):
            st.code(failed[0].error or "", language=None, wrap_lines=True)
    left, right = st.columns(2, gap="large")
    baselines = scores.beside_baselines(review)
    with left:
        _small_table("The winner and the baselines", baselines)
        _small_table("Scores per validation set", scores.by_validation_set(review))
    with right if baselines else left:
        # For an interrupted search, the advice is the Resume button.
        for step in advise(review) if search.status in ("finished", "failed") else ():
            say(step.title, "ty-heading")
            note(step.text)
            shell(step.command)


def _small_table(title: str, content: scores.Table | None) -> None:
    if content:
        say(title, "ty-heading")
        cells = [[cell.text for cell in row.cells] for row in content.rows]
        bold = {
            (r, c)
            for r, row in enumerate(content.rows)
            for c, cell in enumerate(row.cells)
            if cell.best
        }
        table(content.headings, cells, bold=bold)


def _leaderboard(board: scores.Table) -> None:
    """Sorts by the numbers, and shows them as the report does."""
    columns, spellings, widths = {}, {}, {}
    for at, heading in enumerate(board.headings):
        while heading in columns:  # A hyperparameter may be called "trial".
            heading += " "
        cells = [row.cells[at] for row in board.rows]
        # Left to itself the grid keeps the widths of the first rows that it saw.
        longest = max(len(text) for text in [heading, *(cell.text for cell in cells)])
        widths[heading] = st.column_config.Column(width=min(320, 24 + 7 * longest))
        values = [int(c.text) if c.value is None and c.text.isdecimal() else c.value for c in cells]
        spelled = {value: cell.text for value, cell in zip(values, cells, strict=True)}
        numbers = all(is_number(value) or value == "" for value in values)
        if numbers and all(spelled[v] == c.text for v, c in zip(values, cells, strict=True)):
            columns[heading] = pd.Series([None if v == "" else v for v in values], dtype=float)
            spellings[heading] = spelled.get
        else:
            columns[heading] = pd.Series([cell.text for cell in cells])
    styles = [_ROW_STYLES.get(row.style, "") for row in board.rows]
    styled = pd.DataFrame(columns).style.format(spellings, na_rep="–").apply(lambda _: styles)
    st.dataframe(styled, hide_index=True, placeholder="–", column_config=widths, key="board")


def plots(search: Search) -> None:
    with st.spinner("Drawing…"):
        charts = searches.plots(search.pulse)
    free: list = []
    # Those that are left out come last, where they leave no hole.
    for name, chart in sorted(charts.items(), key=lambda named: named[1].figure is None):
        free = [st.container()] if name in _WIDE else free or [*st.columns(2, gap="large")]
        with free.pop(0):
            _plot(name, chart)


def _plot(name: str, chart: Chart) -> None:
    say(chart.title, "ty-heading")
    note(chart.note)
    if chart.figure:
        # The same revision keeps the user's zoom when new results arrive.
        figure = chart.figure | {"layout": chart.figure["layout"] | {"uirevision": name}}
        st.plotly_chart(figure, theme=None, config=CONFIG, key=f"plot-{name}")
