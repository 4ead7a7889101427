"""The validated description of one search, as `spec.json` holds it."""

import math
import pkgutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, model_validator

from tuneyard.core.declaring import tidy
from tuneyard.core.domains import Choice, Conditions, Domain, hull, identity, is_fixed, show
from tuneyard.core.family import ModelFamily
from tuneyard.core.flags import COSTS, FoundSplit, RunFlags, SearchFlags
from tuneyard.core.manifest import FORMAT
from tuneyard.core.registry import family_named
from tuneyard.core.script import Script
from tuneyard.core.usercode import PICKLED, PICKLED_TRAINABLE, load_class
from tuneyard.spec.formats import upgraded
from tuneyard.spec.policy import Policy
from tuneyard.spec.request import FLAG_PREFIX

NO_LIMIT = 10**9
"""The `stop` of a search whose code ends each trial by itself."""

_LOWER_IS_BETTER = ("loss", "val_loss", "val_rmse", "val_mae", *COSTS)
_HIGHER_IS_BETTER = (
    *("mean_accuracy", "val_accuracy", "val_f1", "val_auc"),
    *("val_average_precision", "val_balanced_accuracy", "val_micro_f1", "val_macro_f1"),
    *("val_r2", "val_pearson", "val_spearman", "val_exact_match", "val_chrf", "rows_per_second"),
)
BUILT_IN_METRICS = (*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER, "threshold")
"""All that a built-in model may report. Which of them it does depends on the data."""


def known_mode(metric: str) -> str | None:
    stem = metric.partition("/")[0]
    return "min" if stem in _LOWER_IS_BETTER else "max" if stem in _HIGHER_IS_BETTER else None


class Code(BaseModel, frozen=True):
    """The classes that a search trains."""

    trainable: str
    kind: str = "plain"
    """The name of its model family; else `plain` for a Trainable, `function` or `script`."""
    model: str | None = None
    metrics: str | None = None
    """The import path of the space's own metrics, as a dict."""
    file: str | None = None
    """Where the user's space file was. `code/` holds a copy, under the same name."""
    command: list[str] | None = None
    """The command line to run, if this search tunes a script."""
    folder: str | None = None
    """Where a script runs, or where the modules are that a stored space's code imports."""

    @property
    def family(self) -> ModelFamily | None:
        return family_named(self.kind)

    @property
    def stand_in(self) -> Any:
        """Its family's own Trainable, by which flags can be checked without the user's code."""
        return pkgutil.resolve_name(self.family.trainable) if self.family else None

    @property
    def pickled(self) -> bool:
        """Whether it was defined in a notebook, so that only that process can load it."""
        return PICKLED in (self.trainable, self.model, self.metrics) and not self.folder

    @property
    def stored(self) -> bool:
        """Whether the search holds the whole space, as a `StoredSpace`."""
        return bool(self.folder and not self.command)

    @property
    def script(self) -> Script | None:
        return Script(self.command, Path(self.folder or ".")) if self.command else None

    def load(self, scratch: Path) -> Any:
        """The class, the function or the `Script`."""
        return self.script or load_class(self.trainable, scratch / PICKLED_TRAINABLE)


class PbtSettings(BaseModel):
    """The defaults are those of Ray's `PopulationBasedTraining`, but for `synchronous`."""

    mutations: dict[str, Domain]
    burn_in: int = 0
    quantile: float = 0.25
    resample: float = 0.25
    factors: tuple[float, ...] = (1.2, 0.8)
    synchronous: bool = True


class Lesson(BaseModel):
    """What `--warm_start` keeps of one earlier search."""

    configs: list[dict[str, Any]]
    costs: list[float]
    """How they did in that search, on a scale with a deviation near 1. Lower is better."""


class SearchSpec(SearchFlags, RunFlags):
    """Every flag, settled, with the hyperparameters and the identity of the data."""

    format: int = FORMAT
    id: str
    space: str
    owner: str = ""
    """The login name of whoever began it."""
    code: Code
    params: dict[str, Domain]
    former: dict[str, Domain] = {}
    """For each hyperparameter that steering has touched: all that it was allowed to be before."""
    steered: list[str] = []
    """The journal's requests whose changes these fields hold already. Later ones apply on top."""
    further_objectives: dict[str, str] = {}
    """Their modes, by metric. `metric` and `mode` hold the first objective alone."""
    lessons: list[Lesson] = []
    only_if: Conditions = {}
    has_functions: bool = False
    """Whether new trials need functions of the space, which only its code can give."""
    crossed: list[str] = []
    """The `grid_search` hyperparameters whose points take turns while the others are drawn."""
    pbt: PbtSettings | None = None
    policy: Policy = Policy()
    spellings: dict[str, dict[str, str]] = {}
    """For a script, by hyperparameter: how each listed value was typed, keyed by its JSON."""
    default_point: dict[str, Any] | None = None
    portfolio: list[dict[str, Any]] = []
    """Known good settings, if the space lists several. They run first, and are never pruned."""
    typed: list[str] = []
    """The flags and hyperparameters given. The space's own values do not count for these."""
    data: dict[str, Any] = {}
    """The data flags. Which there are depends on the Trainable."""
    fingerprint: str | None = None
    values_hash: str | None = None
    rows: dict[str, int] = {}
    warnings: list[str] = []
    """About the data. They are shown wherever the scores are."""
    versions: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_formats(cls, fields: Any) -> Any:
        return upgraded(fields) if isinstance(fields, dict) and "format" in fields else fields

    def changed(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def evaluations(self) -> int:
        """How many times an epoch is scored: once, unless `--eval_every` divides it.

        The journal, the trials and the schedulers count evaluations, in fields that are named
        `epoch`. Flags and all that users read are in true epochs. The next two methods convert.
        """
        return math.ceil(self.rows.get("train_rows", 1) / self.eval_every) if self.eval_every else 1

    def evaluations_in(self, epochs: float) -> int:
        """How many evaluations these true epochs take, rounded up."""
        return math.ceil(epochs * self.evaluations * (1 - 1e-12))  # 0.07 * 100 is just over 7.

    def true_epoch(self, evaluations: float) -> float:
        """The epoch that so many evaluations reach, with the decimals that tell them apart."""
        return tidy(round(evaluations / self.evaluations, len(str(self.evaluations)) + 1))

    @property
    def last_evaluation(self) -> int:
        """The one with which a trial reaches `stop`."""
        return self.stop * self.evaluations

    @property
    def usual_first_rung(self) -> float | None:
        """The `grace_period` that the model's family advises, if epochs are divided."""
        family = self.code.family if self.evaluations > 1 else None
        return tidy(family.first_rung * self.stop) if family else None

    def shown_row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row of a trial's history, with its true epoch."""
        return {**row, "epoch": self.true_epoch(row["epoch"])}

    def time_of(self, row: Mapping[str, Any]) -> float | None:
        """What the scheduler's clock reads at an epoch. None if it lacks the time or the metric."""
        policy = self.policy
        time = policy.epochs(row) if policy.clock == "epoch" else row.get(policy.clock)
        return time if self.metric in row else None

    @property
    def objectives(self) -> dict[str, str]:
        """Each metric's mode."""
        return {self.metric: self.mode} | self.further_objectives

    def flag(self, name: str) -> Any:
        """A search flag or a run flag, as it would be typed."""
        joined = {"metric": ",".join(self.objectives), "mode": ",".join(self.objectives.values())}
        return joined.get(name, getattr(self, name))

    def show(self, name: str, value: Any) -> str:
        """A hyperparameter's value. For a script, as it was typed and as the program gets it."""
        typed = self.spellings.get(name)
        return (typed and typed.get(identity(value))) or show(value)

    def show_config(self, config: Mapping[str, Any], names: Iterable[str]) -> str:
        return ", ".join(f"{n} {self.show(n, config[n])}" for n in names if n in config)

    def show_domain(self, name: str) -> str:
        if not isinstance(domain := self.params[name], Choice):
            return str(domain)
        return " | ".join(self.show(name, value) for value in domain.values)

    @property
    def typed_flags(self) -> set[str]:
        """The names in `typed` that are no hyperparameter's, without any prefix."""
        return {name.removeprefix(FLAG_PREFIX) for name in self.typed if name not in self.params}

    @property
    def chosen_backend(self) -> str | None:
        """`auto` remains only where the model has no backend to choose."""
        return None if self.backend == "auto" else self.backend

    @property
    def widest(self) -> Self:
        """The spec with domains that hold every trial's settings, from before any steering too."""
        if not self.former:
            return self
        hulls = {name: hull(was, self.params[name]) for name, was in self.former.items()}
        return self.changed(params=self.params | hulls, former={})

    @property
    def searched(self) -> list[str]:
        """The hyperparameters that differ between trials."""
        mutated, in_use = self.pbt.mutations if self.pbt else {}, self.widest.in_use
        return [name for name, one in in_use.items() if name in mutated or not is_fixed(one)]

    @property
    def found_split(self) -> FoundSplit:
        return FoundSplit(**self.data.get("found_split") or {})

    @property
    def split(self) -> str:
        """The rule that divided the rows, which `--split auto` may have chosen."""
        given = self.data.get("split", "auto")
        return self.found_split.rule if given == "auto" else given

    @property
    def refits_on_test_rows(self) -> bool:
        """Whether the export learns from the latest rows too, once they have tested it."""
        tested = self.rows.get("test_rows") and not self.data.get("test")
        always = (family := self.code.family) and not family.blends  # It takes no --refit.
        return bool((self.refit or always) and tested and self.found_split.rule.startswith("time:"))

    @property
    def held_out(self) -> dict[str, Any]:
        """The flags, besides the seed, that decide which rows the weights never see."""
        given = {name: self.data.get(name) for name in ("val_size", "test_size")}
        given |= {"cv": self.data["cv"]} if self.data.get("cv", 1) not in (None, 1) else {}
        given |= {"refit": self.refit or None}
        if (found := self.found_split).copies or found.rule != "random":
            given["split"] = found.rule + " with copies together" * bool(found.copies)
        return {name: value for name, value in given.items() if value is not None}

    @property
    def in_use(self) -> dict[str, Domain]:
        """The hyperparameters, less those whose condition can never hold."""

        def possible(name: str) -> bool:
            needs = self.only_if.get(name, {}).items()
            return all(possible(n) and any(v in self.params[n] for v in one) for n, one in needs)

        return {name: domain for name, domain in self.params.items() if possible(name)}

    @property
    def limited(self) -> bool:
        """Whether `stop` ends trials. Functions and scripts need not have such a limit."""
        return self.stop < NO_LIMIT
