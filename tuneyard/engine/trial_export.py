"""Exports any trial, as the winner of a search that has no other.

That search lives in the output folder until its `best/` is whole. So it runs wherever a search
does and goes on after a kill, while the trial's own search is only read.
"""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tuneyard.core.manifest import ORIGIN
from tuneyard.core.s3 import Place, local_copy
from tuneyard.decisions.records import Checkpoint, Committed, Issued, Part
from tuneyard.decisions.replay import Replay
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.engine.plan import Plan, pack
from tuneyard.errors import InputError
from tuneyard.spec.request import prefixed
from tuneyard.spec.resume import resumed_setup
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace
from tuneyard.store import storage
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import OWN_NAMES, SearchFolder

UNFINISHED = ".unfinished"


@dataclass(frozen=True, kw_only=True)
class TrialPlan(Plan):
    origin: SearchFolder
    """The search that the trial is of."""
    ancestry: list[Trial]
    """The trial, after any others whose training it went on from."""

    @property
    def trial(self) -> Trial:
        return self.ancestry[-1]

    @property
    def kept_parts(self) -> list[Part]:
        """What an export needs of the trial's checkpoint. Empty if that is gone."""
        parts: list[Part] = ["best"] if self.family else ["best", "last"]
        for saved in self.trial.checkpoints[-1:]:
            parts = [part for part in parts if part in saved.checksums]
            found = [part for part in parts if self.origin.checkpoints.has(saved, part)]
            if found[:1] == parts[:1]:
                return found
        return []

    @property
    def runs_here(self) -> bool:
        """What a user's code saved is only copied, which is not worth starting Ray for."""
        return super().runs_here or bool(self.kept_parts and not self.family)

    def source(self, state: SearchState) -> Replay:
        return Replay(state, self.ancestry)

    def write(self) -> None:
        """Enters the trial as finished if its checkpoint is sound. Otherwise it will be trained."""
        super().write()
        trial = self.trial
        if self.folder.read_state().trials or not (parts := self.kept_parts):
            return
        with suppress(DamagedCheckpoint), closing(self.folder.journal_writer()) as journal:
            saved = self._copied(trial.checkpoints[-1], parts)
            # An ancestor's scores do not count for the trial.
            rows = [{"epoch": row["epoch"]} for row in trial.history[: trial.inherited]]
            rows += trial.history[trial.inherited : _last_epoch(trial, self.spec)]
            ended: Any = {"checkpoint": saved, "ending": "done", "returned": trial.returned}
            journal.append(Issued(trial=trial.number, config=trial.config, seed=trial.seed))
            journal.append(Committed(trial=trial.number, rows=rows, **ended))

    def _copied(self, saved: Checkpoint, parts: list[Part]) -> Checkpoint:
        storage.make_folder(self.folder.checkpoints.folder)
        with ExitStack() as stack:
            opened = {p: stack.enter_context(self.origin.checkpoints.open(saved, p)) for p in parts}
            fill = {p: partial(shutil.copytree, opened[p], dirs_exist_ok=True) for p in parts}
            copy = self.folder.checkpoints.write(self.trial.number, saved.epoch, fill, {})
        return copy.model_copy(update={"best": saved.best})

    def deliver(self) -> None:
        """Moves the finished model into the output folder."""
        output = self.folder.path.parent
        with storage.on_disk(self.folder.best) as best:
            storage.merge(best, output, spared=[path.name for path in output.iterdir()])
        storage.write_file(output / ORIGIN, f"{self.origin.read_spec().id}\n{self.origin.path}")


def plan_export(
    origin: SearchFolder,
    key: str,
    output: Place,
    found: FoundSpace | None,
    flags: Mapping[str, Any],
    scratch: Path,
) -> TrialPlan:
    state, folder = origin.read_state(), SearchFolder(output / UNFINISHED)
    trial = state.named(key)
    if why := state.obstacle_to_export(trial):
        raise InputError(f"{trial.name.capitalize()} {why}, so it has no model.", "trial")
    identity = f"{state.spec.id}-{trial.key}-{trial.best_epoch}"
    earlier = folder.read_spec() if folder.exists() else None
    _check_output(output, origin, earlier is None or earlier.id == identity)
    setup = resumed_setup(state.spec, origin, found, prefixed({**flags, "mlflow": "off"}), scratch)
    pack(setup, origin, scratch, is_named=found is not None)
    start = local_copy(origin.start) if state.spec.restore else None
    setup = replace(setup, spec=_alone(trial, setup.spec).changed(id=identity), start=start)
    given: Any = {"origin": origin, "ancestry": state.ancestry(trial), "code": scratch / "code"}
    return TrialPlan(**vars(setup), folder=folder, earlier=earlier, **given)


def _check_output(output: Place, origin: SearchFolder, is_ours: bool) -> None:
    if {output, *output.parents} & {origin.path / name for name in OWN_NAMES}:
        raise InputError(f"--output {output} is part of the search. Name another folder.", "output")
    if not (output / UNFINISHED).exists():
        SearchFolder(output).check_unused(resumable=False)
    elif not is_ours:
        raise InputError(
            f"{output} holds another trial's unfinished export. Delete it, or name a new --output.",
            "output",
        )


def _last_epoch(trial: Trial, spec: SearchSpec) -> int:
    """A user's code may save some epochs only, and so has to go as far as it went."""
    return trial.best_epoch if spec.code.family else trial.epoch


def _alone(trial: Trial, spec: SearchSpec) -> SearchSpec:
    """The spec of a search in which nothing ends the trial early, and no other joins its model."""
    last = _last_epoch(trial, spec)
    ends_by_itself = last >= spec.last_evaluation or trial.returned is not None
    stop_at = spec.policy.stop_at | ({} if ends_by_itself else {"epoch": last})
    return spec.changed(
        **dict.fromkeys(["time_budget", "target_score", "register_as"]),
        **dict.fromkeys(["dashboard", "tensorboard", "checkpoint_at_end"], False),
        **dict.fromkeys(["trials", "ensemble", "concurrency"], 1),
        patience=0,
        rank="last" if spec.code.family else spec.rank,
        policy=spec.policy.model_copy(update={"clock": "epoch", "stop_at": stop_at}),
    )
