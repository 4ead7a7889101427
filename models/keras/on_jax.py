"""Keras epochs on JAX: one jitted scan per epoch, with each batch sharded over the devices."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tuneyard.core.process import importing, private_randomness
from tuneyard.errors import InputError, UnfitNode
from tuneyard.models import devices as cards
from tuneyard.models.agreement import Changes, disagreement
from tuneyard.models.driver import gpu_advice
from tuneyard.models.keras.backend import EpochRunner
from tuneyard.models.keras.network import Inputs
from tuneyard.models.keras.step import Step

_INSTALLS = {
    13: "`make install GPU=1` or `pip install '.[gpu]'` in Tuneyard's folder",
    12: "`pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt && "
    f"pip install 'jax[cuda12]=={jax.__version__}'`",
}
_WHOLE_CARD = 0.95
"""The part of its own card that a trial may allocate. CUDA and its libraries need the rest."""
_CACHE_BYTES = 2**28
_CHECKED_BATCHES = 3
"""The last batch may run outside the scan, which needs two to be a loop."""
_USE_TENSORFLOW = "Start the search with --backend tensorflow."

State = list[jax.Array]
"""The values of a step's variables."""

# Keras looks for TensorFlow once, when it first seeds or saves. Importing it takes over a second.
with importing(without=["tensorflow"]), private_randomness():
    keras.utils.set_random_seed(0)


class JaxRunner(EpochRunner):
    def __init__(self, gpus: float, threads: int, devices: Sequence[jax.Device] = ()) -> None:
        # JAX reads these settings when it first computes.
        os.environ["PJRT_NPROC"] = str(threads)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        if gpus:
            devices = _claim_gpus(gpus)
        else:
            jax.config.update("jax_platforms", "cpu")
        self._mesh = Mesh(np.array(devices), "rows") if len(devices) > 1 else None
        self.trusts_scan = not gpus
        """On a card, a scan must first agree with eager steps."""

    @staticmethod
    def gpu_problem(gpus: float) -> str | None:
        _limit_memory(gpus)  # Under --debug, this process goes on to train.
        if problem := _missing_gpus(gpus):
            return problem
        try:  # A card that is too new for the build is listed all the same.
            (jnp.ones((2, 2)) @ jnp.ones((2, 2))).block_until_ready()
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            return f"JAX {jax.__version__} cannot run on this GPU ({reason}). {_advice()}"
        return None

    def share_programs(self, folder: Path) -> None:
        if not jax.config.jax_compilation_cache_dir:  # The user's own serves as well.
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            # Only with a limit does JAX lock the folder against other writers.
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)

    def resident(self, array: np.ndarray) -> jax.Array:
        try:
            return jax.device_put(np.asarray(array), _sharding(self._mesh)).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            raise cards.rows_do_not_fit(array.nbytes, str(error)) from None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """JAX needs none, but an error inside may mean that the model needs TensorFlow."""
        try:
            yield
        except Exception as error:
            doubt = "This ran on JAX. Was the model written for TensorFlow?"
            error.add_note(f"{doubt} {_USE_TENSORFLOW}")
            raise

    def compile(self, step: Step, xla: bool) -> "JaxEpoch":
        return JaxEpoch(step, self._mesh, self)


class JaxEpoch:
    """Compiled for each batch size, when it first trains."""

    def __init__(self, step: Step, mesh: Mesh | None, runner: JaxRunner) -> None:
        self.step, self.variables, self._mesh = step, step.variables, mesh
        self._runner, self._eager = runner, False
        self._run = jax.jit(partial(_epoch, step, mesh), out_shardings=_sharding(mesh))
        self._forward = jax.jit(partial(_forward, step))
        if not step.takes_padding:
            _check_traces(step, runner)

    def train(self, inputs: Inputs, targets: jax.Array, batches: np.ndarray) -> tuple[float, int]:
        if not (self._runner.trusts_scan or self._eager):
            self._check(inputs, targets, batches[:_CHECKED_BATCHES])
        run = self._run_eagerly if self._eager else self._run
        state, totals = run(self._state(), inputs, targets, batches)
        for variable, value in zip(self.variables, state, strict=True):
            variable.assign(value)
        loss, hits = jax.device_get(totals)
        return float(loss), int(hits)

    def _run_eagerly(self, *arguments: Any) -> tuple[State, Any]:
        with jax.disable_jit():
            return _epoch(self.step, None, *arguments)

    def _check(self, *rows: Any) -> None:
        """Compares the scan with eager steps from the same state, and so with the same masks."""
        before = self._state()
        trains = {id(weight) for weight in self.step.network.trainable_weights}

        def changes(state: State, totals: Any) -> Changes:
            steps = zip(self.variables, state, before, strict=True)
            weights = [np.ravel(new) - np.ravel(old) for v, new, old in steps if id(v) in trains]
            return {"loss": np.ravel(totals[0]), "weights": np.concatenate(weights)}

        scanned, eager = (changes(*run(before, *rows)) for run in (self._run, self._run_eagerly))
        if difference := disagreement(scanned, eager):
            logging.getLogger(__name__).warning(
                "Training without a compiled epoch, and so far slower: it differed from eager "
                f"steps {difference}. --gpu 0 is probably faster."
            )
        self._eager, self._runner.trusts_scan = bool(difference), not difference

    def forward(self, inputs: Inputs) -> np.ndarray:
        return np.asarray(self._forward(self._state(), inputs))

    def _state(self) -> State:
        state = [variable.value for variable in self.variables]
        # New and loaded values are on the first device only, which would be another program.
        return jax.device_put(state, _sharding(self._mesh)) if self._mesh else state


def _check_traces(step: Step, runner: JaxRunner) -> None:
    """A user's model may need TensorFlow. Tracing one batch shows that, and compiles nothing."""
    if step.has_train_step:
        raise InputError(f"This model's own train_step needs TensorFlow. {_USE_TENSORFLOW}")
    encoder = step.encoder
    inputs = {name: np.zeros((2, x.shape[1]), x.dtype) for name, x in step.inputs.items()}
    classes = encoder.task == "classification"
    targets = np.zeros(2, "int32") if classes else np.zeros((2, encoder.n_outputs), "float32")
    state = [variable.value for variable in step.variables]
    with runner.scope():
        jax.eval_shape(partial(_learn, step), state, inputs, targets, np.full(2, 0.5, "float32"))


def _sharding(mesh: Mesh | None, *axes: str) -> NamedSharding | None:
    """Without an axis, every device holds the whole array."""
    return NamedSharding(mesh, PartitionSpec(*axes)) if mesh else None


def _scope(step: Step, state: State) -> keras.StatelessScope:
    """Inside, the step's variables hold these values, and assignments are only noted."""
    return keras.StatelessScope(zip(step.variables, state, strict=True), collect_losses=True)


def _forward(step: Step, state: State, inputs: Inputs) -> jax.Array:
    with _scope(step, state):
        return step.scored(inputs).astype("float32")


def _epoch(
    step: Step, mesh: Mesh | None, state: State, inputs: Inputs, targets: Any, batches: Any
) -> tuple[State, Any]:
    def batch(state: State, part: tuple[jax.Array, jax.Array]) -> tuple[State, Any]:
        rows, real = part
        x, y = jax.tree.map(lambda column: column[rows], (inputs, targets))
        if mesh:
            # XLA splits the step to match, so statistics and gradients are the whole batch's.
            x, y = jax.lax.with_sharding_constraint((x, y), _sharding(mesh, "rows"))
        state, loss, outputs = _learn(step, state, x, y, real / real.sum())
        return state, step.totals(loss, outputs, y, real)

    real = jnp.arange(batches.size).reshape(batches.shape) < len(targets)
    # A step that cannot take padding gets its short last batch after the scan.
    n_left = 0 if step.takes_padding else len(targets) % batches.shape[1]
    scanned = slice(-1 if n_left else None)
    state, totals = jax.lax.scan(batch, state, (batches[scanned], real[scanned]))
    totals = jax.tree.map(jnp.sum, totals)
    if n_left:
        state, last = batch(state, (batches[-1, :n_left], real[-1, :n_left]))
        totals = jax.tree.map(jnp.add, totals, last)
    return state, totals


def _learn(step: Step, state: State, inputs: Inputs, targets: Any, shares: Any) -> Any:
    """The state after one batch, and the batch's loss and outputs from before it."""
    weights, (optimizer,) = step.network.trainable_weights, step.optimizers
    before = _scope(step, state)

    def objective(values: State) -> Any:
        with before as scope:
            for weight, value in zip(weights, values, strict=True):
                weight.assign(value)
            loss, outputs = step.loss(inputs, targets, shares)
            changed = [scope.get_current_value(variable) for variable in step.variables]
            return optimizer.scale_loss(loss), (changed, loss, outputs)

    values = [before.get_current_value(weight) for weight in weights]
    gradients, (state, loss, outputs) = jax.grad(objective, has_aux=True)(values)
    with _scope(step, state) as scope:
        optimizer.apply(gradients, weights)
        step.update_average()
    return [scope.get_current_value(variable) for variable in step.variables], loss, outputs


def _gpus() -> list[jax.Device]:
    try:
        return jax.devices("gpu")
    except RuntimeError:  # There is no plugin, or it found no card.
        return []


def _advice() -> str:
    plugins = (cuda for cuda in _INSTALLS if find_spec(f"jax_cuda{cuda}_plugin"))
    return gpu_advice(_INSTALLS, next(plugins, None))


def _missing_gpus(gpus: float) -> str | None:
    return cards.missing_gpus(f"JAX {jax.__version__}", len(_gpus()), gpus, _advice)


def _limit_memory(gpus: float) -> int | None:
    """Left alone, JAX allows itself three quarters of each card. Returns a share's bytes."""
    old_name = os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # Both names are an error.
    if gpus >= 1:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", old_name or str(_WHOLE_CARD))
        return None
    limit = cards.memory_share(gpus, card := cards.card_bytes())
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(limit / card)
    return limit


def _claim_gpus(gpus: float) -> list[jax.Device]:
    limit = _limit_memory(gpus)
    if problem := _missing_gpus(gpus):
        raise UnfitNode(problem)
    devices = _gpus()[: cards.device_count(gpus)]
    # The allocator rounds its limit up to a whole page.
    if limit and (devices[0].memory_stats() or {}).get("bytes_limit", 0) > limit + 2**22:
        raise cards.limited_too_late("JAX", gpus)
    return devices
