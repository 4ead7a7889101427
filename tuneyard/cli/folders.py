"""The commands that show, compare, mirror or remove search folders."""

import json

from tuneyard.cli.arguments import Command
from tuneyard.cli.outputs import check_output
from tuneyard.core.declaring import flag
from tuneyard.core.s3 import place
from tuneyard.errors import InputError, SearchFailed
from tuneyard.report import tables
from tuneyard.report.comparison import Comparison
from tuneyard.report.page import write_report
from tuneyard.report.review import Review
from tuneyard.report.summary import drawn, print_summary, what_stays
from tuneyard.report.terminal import Terminal, readable, size
from tuneyard.spec.tracking import resumed_uri, without_password
from tuneyard.store import removal, storage
from tuneyard.store.folder import SearchFolder, latest
from tuneyard.store.listing import DEPTH, entries
from tuneyard.store.results import status_json
from tuneyard.tracking.process import MirrorProcess


def named_folder(named: str) -> SearchFolder:
    """The search that was named, or else the latest."""
    return SearchFolder.find(named) if named else latest()


@Command("list [PLACE] [--json]")
def list_searches(
    named: str = "", *, as_json: bool = flag(False, "Print the list as JSON.", alias="json")
) -> None:
    """List the searches under a folder or an S3 prefix. Without PLACE: those started from here."""
    found = entries(place(named) if named else None)
    if as_json:
        print(json.dumps([entry.model_dump() for entry in found], allow_nan=False))
    elif found:
        Terminal().draw(drawn(tables.searches(found)))
    else:
        Terminal().say(
            f"There is no search in {named or 'results'}, or up to {DEPTH} folders deep."
        )


@Command("status [DIR] [--json] [--watch]")
def status(
    named: str = "",
    *,
    as_json: bool = flag(False, "Print every trial's history as JSON.", alias="json"),
    watch: bool = flag(False, "Follow the search until it ends. Ctrl-C leaves it running."),
) -> None:
    """Show a search's leaderboard, also while it runs. Without DIR: the latest search."""
    folder = named_folder(named)
    if watch:
        from tuneyard.service import following

        following.watch(folder, Terminal(stderr=as_json))
    if as_json:
        print(json.dumps(status_json(folder), allow_nan=False))
    else:
        running = folder.is_running()
        print_summary(Terminal(), folder.read_state(), folder, running, rows=30)


@Command("logs DIR [--trial N] [--follow]")
def logs(
    named: str = "",
    *,
    trial: str | None = flag(None, "The trial's number. 3r2 is its second repeat under confirm."),
    follow: bool = flag(False, "Go on printing until it ends. Ctrl-C leaves it running."),
) -> None:
    """Print up to 1 MB of a detached search's output, or a trial's. Without DIR: the latest."""
    from tuneyard.service.following import follow_log, output_of

    folder = named_folder(named)
    key = folder.read_state().named(trial).key if trial else None
    log = output_of(folder, key)
    if not (trial or log or folder.supervision.is_held()):
        raise InputError(
            f"{folder} printed to its own terminal. Give --trial N, or use status --watch."
        )
    if log and not follow:
        Terminal().say(readable(log))
    elif not (follow and follow_log(folder, key, Terminal())):
        Terminal(stderr=True).say(f"{f'Trial {trial}' if trial else 'It'} has printed nothing.")


@Command("report DIR")
def report(named: str = "") -> None:
    """Write a search's report.html again, also while it runs. Without DIR: the latest search."""
    folder = named_folder(named)
    shown = f"{folder}/{folder.report.name}"
    try:
        write_report(folder)
    except OSError as error:
        raise InputError(
            f"{shown} cannot be written: {error.strerror or error}. Make room or allow "
            "writing there, or copy the search elsewhere."
        ) from None
    Terminal().say(f"Wrote {shown}")


@Command("compare DIR DIR... [--json]")
def compare(
    *named: str,
    as_json: bool = flag(False, "Print the comparison as JSON.", alias="json"),
    output: str | None = flag(
        None, "The page with the plot. Default: comparison.html, or none with --json."
    ),
) -> None:
    """Set searches side by side: winners, scores, baselines, time, and what differed."""
    folders = {folder.path: folder for folder in map(SearchFolder.find, named)}
    if len(folders) < 2:
        raise InputError("compare needs two different searches or more: compare DIR DIR.")
    comparison, terminal = Comparison([*map(Review.read, folders.values())]), Terminal()
    if page := output or ("" if as_json else "comparison.html"):
        if not page.lower().endswith(".html"):
            raise InputError(f"--output {page} would be a web page. Give a name ending in .html.")
        check_output(place(page))
        try:
            storage.write_file(place(page), comparison.page())
        except OSError as error:
            reason = error.strerror or error
            raise InputError(
                f"{page} cannot be written: {reason}. Name another --output."
            ) from None
    if as_json:
        print(json.dumps(comparison.as_json(), allow_nan=False))
        return
    for title, table in comparison.tables().items():
        terminal.say(f"\n{title}\n", "bold")
        terminal.draw(drawn(table))
    terminal.say(f"\n{comparison.verdict}", "bold yellow" if comparison.obstacles else "bold")
    terminal.say(f"For best score against time, open {page}")


@Command("remove DIR [--yes]")
def remove(named: str = "", *, yes: bool = flag(False, "Do not ask.")) -> None:
    """Delete a search's folder, after showing what that frees and asking."""
    terminal = Terminal()
    if not named:
        raise InputError("remove needs the search's folder: remove DIR.")
    theirs = removal.foreign(folder := removal.removable(named))
    sizes = removal.sizes(folder, without=theirs)
    terminal.say(f"Removing {folder} frees {size(sizes.total())}:", "bold")
    for name, count in sizes.most_common():
        if not name.startswith(".tuneyard."):
            terminal.say(f"  {size(count):>9}  {name}")
    terminal.say(what_stays(folder.read_spec(), folder))
    try:
        agreed = yes or input("Remove it? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise InputError("There was no answer, so nothing was removed. Add --yes.") from None
    if agreed:
        theirs = removal.remove_search(folder)
    stay = f" Your own files stay in {folder}: {removal.in_words(theirs)}." if theirs else ""
    terminal.say(f"Removed.{stay}" if agreed else "Nothing was removed.")


@Command("sync DIR")
def sync(
    named: str = "",
    *,
    mlflow: str | None = flag(None, "The tracking URI. Default: the search's own."),
) -> None:
    """Bring MLflow up to date from a search's folder."""
    folder = named_folder(named)
    stored = folder.read_spec().mlflow
    uri = resumed_uri(mlflow, None if stored == "off" else stored)
    if uri is None:
        raise InputError("sync needs a store. Give its URI with --mlflow.")
    if folder.is_running() and stored != "off":
        raise InputError(f"{folder} is running, and keeps MLflow up to date itself.")
    if problem := MirrorProcess(folder, uri).finish(None):
        raise SearchFailed(problem)
    Terminal().say(f"MLflow at {without_password(uri)} is up to date with {folder}.")
