"""What is printed about a confirmation: its plan, its table and its verdict."""

from rich.table import Table

from tuneyard.analysis.confirmation import LEVEL, Confirmation, Finalist
from tuneyard.console.commands import command
from tuneyard.console.tables import counted, new_table, number, settings
from tuneyard.console.terminal import Terminal, plain
from tuneyard.params import show
from tuneyard.store.finalists import SEEDS, TOP, begun_repeats, default_trial
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Shortlist
from tuneyard.store.state import SearchState


def confirm_command(folder: SearchFolder, listed: Shortlist) -> str:
    top = [] if listed.top == TOP else ["--top", listed.top]
    seeds = [] if listed.seeds == SEEDS else ["--seeds", listed.seeds]
    return command("confirm", folder, *top, *seeds)


def outline(state: SearchState, listed: Shortlist) -> list[str]:
    spec, default = state.spec, default_trial(state)
    begun = begun_repeats(state, listed)
    done = sum(one.ending not in (None, "failed") and not state.cut_short(one) for one in begun)
    best = "lowest" if spec.mode == "min" else "highest"
    lines = [
        f"{counted(len(listed.trials), 'finalist')} on {listed.seeds} fresh seeds each, ranked by "
        f"the {best} mean {spec.metric}" + (f"; {done} repeats are done already" if done else ""),
        f"At most {counted(spec.stop, 'epoch')} each"
        + (f"; patience {spec.patience}" if spec.patience else "")
        + ("; none is pruned" if spec.rungs else ""),
    ]
    for trial in map(state.find, listed.trials):
        role = " (the default point)" if trial is default else ""
        lines.append(f"{trial.name}{role}: {settings(trial.config, spec.searched)}".rstrip(": "))
    return lines


def finalists_table(state: SearchState, confirmation: Confirmation) -> Table:
    searched = state.spec.searched
    interval = [f"{LEVEL:.0%} interval"] if confirmation.complete else []
    headings = [f"mean {confirmation.metric}", *interval, "seeds", *searched]
    table = new_table("trial", "", *headings, left=2)
    for finalist in confirmation.finalists:
        bounds = " to ".join(map(number, finalist.interval)) if finalist.interval else "-"
        cells = [
            f"{finalist.trial}{' (default)' if finalist.is_default else ''}",
            _standing(confirmation, finalist),
            number(finalist.mean),
            *([bounds] if interval else []),
            len(finalist.scores),
            *(show(finalist.config[name]) for name in searched),
        ]
        table.add_row(*map(plain, cells), style="bold" if finalist is confirmation.leader else None)
    return table


def _standing(confirmation: Confirmation, finalist: Finalist) -> str:
    if finalist is confirmation.leader:
        return "leads"
    if finalist.tied:
        return "tied"
    if finalist.lost:
        return f"{finalist.lost} lost"
    return "behind" if confirmation.complete else ""


def print_confirmation(terminal: Terminal, state: SearchState, confirmation: Confirmation) -> None:
    terminal.say("\nConfirmation on fresh seeds\n", "bold")
    terminal.draw(finalists_table(state, confirmation))
    terminal.say("")
    for sentence in confirmation.verdict():
        terminal.say(sentence, "yellow" if sentence == confirmation.outdated else "")
    begun = begun_repeats(state, state.shortlist) if state.shortlist else []
    failed = [repeat for repeat in begun if repeat.ending == "failed"]
    if failed and not (state.ended and state.ended.error):
        terminal.say(f"\n{failed[0].name.capitalize()} failed:\n{failed[0].error}", "red")
        terminal.say("If the machine was at fault, confirm again: failed repeats start afresh.")
