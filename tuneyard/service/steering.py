"""Sends `steer` and `stop` to a search. If no process runs it, the sender journals the request."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tuneyard.core.credentials import masked
from tuneyard.core.domains import Choice, flatten, to_json
from tuneyard.core.process import command, user_name
from tuneyard.decisions.records import STEERABLE, Steered
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.steering import NO_CHANGE, answer, describe
from tuneyard.errors import Busy, InputError, TuneyardError, about_flag
from tuneyard.report.commands import Commands
from tuneyard.spec import hyperparameters
from tuneyard.spec.request import sort_flags
from tuneyard.spec.script import kept_apart, with_spellings
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.journal import JournalReader
from tuneyard.store.writing import answer_requests

PATIENCE = 60
"""Seconds to wait for an answer. A killed driver's lease on S3 ends within them."""
_PAUSE = 0.2


def change(spec: SearchSpec, flags: Mapping[str, Any], add: str | None = None) -> Steered:
    """The request that these flags of `steer` make."""
    family, given = spec.code.family, sort_flags(flags, spec.code.stand_in, spec.params)
    for name in given.flags.keys() - {*STEERABLE}:
        raise InputError(
            f"steer changes hyperparameters and --{', --'.join(STEERABLE)}, but not --{name}. Stop "
            "the search, and give that to --resume.",
            name,
        )
    values = {n: kept_apart(one) if spec.code.command else one for n, one in given.params.items()}
    params = hyperparameters.typed(values, spec.widest.params, family)
    typed = with_spellings(spec.changed(spellings={}), given.params if spec.code.command else {})
    with about_flag("add"):
        added = None if add is None else _settings(spec, add)
    if not (params or given.flags or added):
        raise InputError("Say what to change, as in --trials 50, --lr '[0.01,0.1]' or --add JSON.")
    if masked(text := f"{params} {added}") != text:
        raise InputError("A value holds a credential, which the folder and the report would show.")
    return Steered(
        by=user_name(), params=params, spellings=typed.spellings or None, add=added, **given.flags
    )


def _settings(spec: SearchSpec, text: str) -> dict[str, Any]:
    """One trial's, checked as flags are."""
    try:
        given = flatten({**json.loads(text)})
    except (ValueError, TypeError):
        given = {}
    if not given:
        raise InputError("""--add takes one trial's settings as JSON, such as '{"lr": 0.01}'.""")
    typed = {name: Choice(values=[to_json(name, value)]) for name, value in given.items()}
    found = hyperparameters.typed(typed, spec.widest.params, spec.code.family)
    return {name: one.values[0] for name, one in found.items() if isinstance(one, Choice)}


def send(folder: SearchFolder, request: Steered, patience: float = PATIENCE) -> str:
    """Returns what came of it, in words. Raises `InputError` if it is refused."""
    journal, running = folder.journal_reader(), folder.is_running()
    state = SearchState(folder.read_spec(), journal.read())
    if not (line := answer(state, request, running)).refused:
        end = time.monotonic() + patience
        try:
            folder.requests.send(request)
            line = _await_answer(folder, journal, state, request, end)
        except PermissionError:
            raise InputError(f"You may not write to {folder}. Ask its owner for that.") from None
        while line.stop == "search" and folder.is_running() and time.monotonic() < end:
            time.sleep(_PAUSE)  # Or a resume that follows would find the folder taken.
    if line.refused and not line.refused.startswith(NO_CHANGE):
        raise InputError(line.refused)
    return line.refused or _in_words(folder, state, line)


def _await_answer(
    folder: SearchFolder, journal: JournalReader, state: SearchState, request: Steered, end: float
) -> Steered:
    while request.request not in state.requests:
        if time.monotonic() > end:
            raise TuneyardError(
                f"{folder} has not answered yet. The request stays in its folder, and takes effect "
                f"when the search reads it. `{command('status', folder)}` will show that."
            )
        if not folder.is_running():
            with suppress(Busy), folder.lock():  # Whoever has taken it first will answer.
                answer_requests(folder)
        time.sleep(_PAUSE)
        for record in journal.read():
            state.apply(record)
    return state.requests[request.request]


def _in_words(folder: SearchFolder, state: SearchState, line: Steered) -> str:
    spec, said = state.spec, [describe(line, state.spec)]
    if spec.policy.searcher and (line.params or line.add):
        said.append(f"Tuneyard's own sampler takes over from {spec.policy.searcher}.")
    if (line.params or line.trials) and len(state.trials) >= (spec.trials or math.inf):
        said.append(f"All {spec.trials} trials have begun. Raise --trials for any more to run.")
    if line.changes_work and not line.add and (goal := state.goal_met):
        said.append(f"--{goal} is met, so no new trial begins. Give --resume another.")
    if line.changes_work and not state.has_time:
        said.append("The time budget is spent. Raise --time_budget for any more to run.")
    if line.idle or line.stop == "search":
        lead = "It is not running" if line.idle else "Committed work is kept"
        said.append(f"{lead}. To go on:\n  {Commands.here(spec, folder).resume({})}")
    return "\n".join(said)
