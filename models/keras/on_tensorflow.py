"""Keras epochs on TensorFlow: one `tf.function` per epoch, mirrored over several devices."""

import contextlib
import ctypes
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import tensorflow as tf

from tuneyard.errors import InputError, UnfitNode
from tuneyard.models import devices as cards
from tuneyard.models.driver import gpu_advice
from tuneyard.models.keras import patches
from tuneyard.models.keras.backend import EpochRunner
from tuneyard.models.keras.network import Inputs
from tuneyard.models.keras.step import Step

# Its warnings are about retracing, which a search does on purpose.
tf.get_logger().setLevel(logging.ERROR)

_INSTALL = (
    "`make install GPU=keras` or `pip install '.[cuda]'` in Tuneyard's folder, in an environment "
    "without a CUDA build of torch"
)
_TENSOR_ALIGNMENT = 64
_SEED_STRIDE = 1_000_003


class TensorFlowRunner(EpochRunner):
    def __init__(self, gpus: float, threads: int, devices: Sequence[str] = ()) -> None:
        if gpus and (problem := _missing_gpus(gpus)):
            raise UnfitNode(problem)
        if 0 < gpus < 1:
            _cap_memory(gpus)
        count = cards.device_count(gpus)
        with contextlib.suppress(RuntimeError):  # TensorFlow has already started.
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(count)
        devices = devices or [f"GPU:{index}" for index in range(count)]
        self._strategy = None
        if len(devices) > 1:
            # Unlike NCCL, the default between GPUs, this reduction works on every kind of device.
            reduction = tf.distribute.ReductionToOneDevice()
            self._strategy = tf.distribute.MirroredStrategy(devices, reduction)

    @staticmethod
    def gpu_problem(gpus: float) -> str | None:
        if problem := _missing_gpus(gpus):
            return problem
        try:  # A card that is too new for the build is listed all the same.
            with tf.device("GPU:0"):
                tf.function(tf.exp, jit_compile=True)(tf.ones(2) + 1).numpy()
        except tf.errors.OpError as error:
            reason = error.message.strip().partition("\n")[0]
            return f"TensorFlow {tf.__version__} cannot run on this GPU ({reason}). {_advice()}"
        return None

    def resident(self, array: np.ndarray) -> tf.Tensor:
        on_cpu = not tf.config.list_logical_devices("GPU")
        if on_cpu and (shared := _writable_map(array)) is not None:
            return tf.experimental.dlpack.from_dlpack(shared.__dlpack__())
        try:
            return tf.identity(np.asarray(array))
        except (tf.errors.ResourceExhaustedError, tf.errors.InternalError) as error:
            # A failed copy to a GPU is reported as an internal error.
            raise cards.rows_do_not_fit(array.nbytes, error.message) from None

    def scope(self) -> contextlib.AbstractContextManager:
        return self._strategy.scope() if self._strategy else contextlib.nullcontext()

    def uses_xla(self, step: Step, n_batches: int) -> bool:
        """Whether XLA repays the second that it takes to compile, within about 100 epochs.

        Per batch it saves a fixed 0.2 ms, and as much again for every 50,000 weights. Past a
        million weights the time goes to matrix products, which it does not speed up.
        """
        n_weights = step.network.n_weights
        repays = n_weights <= 1_000_000 and n_batches * (1 + n_weights / 50_000) >= 50
        # XLA compiles for one device and one batch shape.
        return repays and step.takes_padding and self._strategy is None

    def compile(self, step: Step, xla: bool) -> "TensorFlowEpoch":
        return TensorFlowEpoch(step, self._strategy, xla)

    def free(self) -> None:
        """TensorFlow still keeps some megabytes for each trace that XLA has run."""
        super().free()
        tf.random.set_seed(None)  # The one public call that empties the cache of kernels by shape.
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)


class TensorFlowEpoch:
    """Traced once for every batch size."""

    def __init__(self, step: Step, strategy: tf.distribute.Strategy | None, xla: bool) -> None:
        self.step, self._strategy = step, strategy
        inputs = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in step.inputs.items()}
        targets = tf.TensorSpec([None, step.encoder.n_outputs])
        if step.encoder.task == "classification":
            targets = tf.TensorSpec([None], tf.int32)
        learn = _mirrored(step, strategy) if strategy else partial(_learn, step)
        if strategy or not step.takes_padding:
            # A user's step may make variables on its first call, which a loop's body may not.
            learn = _traced(learn, inputs, targets, tf.TensorSpec([None]))
        batches = tf.TensorSpec([None, None], tf.int32)
        self._run = _traced(partial(_epoch, step, learn, xla), inputs, targets, batches, xla=xla)
        inputs = {name: spec for name, spec in inputs.items() if name != "weights"}
        self._forward = _traced(lambda rows: tf.cast(step.scored(rows), tf.float32), inputs)
        self.variables = _state(step, strategy or tf.distribute.get_strategy(), self._run)

    def train(self, inputs: Inputs, targets: tf.Tensor, batches: np.ndarray) -> tuple[float, int]:
        if self._strategy:
            _follow_first_device(self._strategy, self.variables)
        loss, hits = self._run(inputs, targets, tf.constant(batches))
        return float(loss), int(hits)

    def forward(self, inputs: Inputs) -> np.ndarray:
        return self._forward(inputs).numpy()


def _traced(function: Callable[..., Any], *specs: Any, xla: bool | None = None) -> Any:
    return tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*specs)


def _epoch(
    step: Step, learn: Any, xla: bool, inputs: Inputs, targets: tf.Tensor, batches: tf.Tensor
) -> Any:
    n_batches, size = tf.unstack(tf.shape(batches))

    def batch(index: tf.Tensor, total_loss: tf.Tensor, total_hits: tf.Tensor) -> Any:
        n_real = tf.minimum(size, tf.shape(targets)[0] - index * size)
        # XLA wants one shape, so there the last batch keeps its padding, which counts for 0.
        rows = tf.gather(batches, index) if xla else batches[index, :n_real]
        real = tf.range(tf.size(rows)) < n_real
        wanted = tf.gather(targets, rows)
        given = {name: tf.gather(x, rows) for name, x in inputs.items()}
        shares = tf.cast(real, tf.float32) / tf.cast(n_real, tf.float32)
        loss, outputs = learn(given, wanted, shares)
        loss, hits = step.totals(loss, outputs, wanted, real)
        return index + 1, total_loss + loss, total_hits + hits

    start = (0, 0.0, 0)
    loop = tf.while_loop(lambda index, *_: index < n_batches, batch, start, parallel_iterations=1)
    return loop[1:]


def _learn(step: Step, inputs: Inputs, targets: tf.Tensor, shares: tf.Tensor) -> tuple[Any, Any]:
    """Updates the weights. Returns the batch's loss and outputs, from before the update."""
    network, optimizer = step.network, step.optimizers[-1]
    weights = network.front_weights if step.has_train_step else network.trainable_weights
    with tf.GradientTape() as tape:
        if step.has_train_step:
            # `train_step` shows neither its outputs nor its tape. A pass of our own gives the
            # scores and the embeddings' gradients; in inference mode, it changes no state.
            matrix = network.matrix(inputs)
            outputs = tf.cast(network.body(matrix, training=False), tf.float32)
            loss = step.plain_loss(inputs, targets, outputs, shares)
        else:
            loss, outputs = step.loss(inputs, targets, shares)
        scaled = optimizer.scale_loss(loss)
    if weights:
        # An embedding's gradient is sparse, which not every optimizer takes.
        gradients = tape.gradient(scaled, weights)
        dense = [g if g is None else tf.convert_to_tensor(g) for g in gradients]
        optimizer.apply_gradients(zip(dense, weights, strict=True))
        step.update_average()
    if step.has_train_step:
        row_weights = [inputs["weights"][:, 0]] if step.weighted else []
        network.body.train_step((matrix, targets, *row_weights))
    return loss, outputs


def _state(step: Step, strategy: tf.distribute.Strategy, traced: Any) -> list[tf.Variable]:
    """The step's variables, then any others that it reads, such as a user's second optimizer."""
    known = [variable.value for variable in step.variables]
    # On several devices, the trace holds each device's copy of a variable.
    read = {id(v.handle): strategy.extended.value_container(v) for v in traced.variables}
    # Captures come in the order of first use, which is the same in every process.
    others = {id(v): v for x in traced.captured_inputs if (v := read.get(id(x))) is not None}
    for variable in known:
        others.pop(id(variable), None)
    return [*known, *others.values()]


def _mirrored(step: Step, strategy: tf.distribute.Strategy) -> Callable[..., tuple[Any, Any]]:
    """Splits each batch between the devices, and learns what one would from the whole."""
    with strategy.scope():
        seeds = patches.seed_generator.global_seed_generator()

    def learn(inputs: Inputs, targets: tf.Tensor, shares: tf.Tensor) -> tuple[Any, Any]:
        n_rows, n_devices = tf.size(shares), strategy.num_replicas_in_sync
        counts = (n_rows + tf.range(n_devices - 1, -1, -1)) // n_devices
        starts = tf.cumsum(counts, exclusive=True)
        weights = tf.cast(counts, tf.float32) / tf.cast(n_rows, tf.float32)

        def part(context: Any) -> Any:
            # The mean of no rows is NaN, so a device without any repeats the last, at weight 0.
            device = context.replica_id_in_sync_group
            count = tf.maximum(counts[device], 1)
            rows = tf.minimum(starts[device], n_rows - 1) + tf.range(count)
            given = {name: tf.gather(x, rows) for name, x in inputs.items()}
            return given, tf.gather(targets, rows), tf.fill([count], 1 / tf.cast(count, tf.float32))

        parts = strategy.experimental_distribute_values_from_function(part)
        try:
            with (
                patches.weighted_gradients(weights),
                patches.whole_batch_statistics(weights),
                patches.shared_seeds(seeds),
                tf.variable_creator_scope(_outside_the_trace),
            ):
                results = strategy.run(lambda *batch: _learn(step, *batch), parts)
        except RuntimeError as error:
            if "merge_call" not in str(error):
                raise
            raise InputError(
                "This model cannot be split between devices: it applies gradients or batch "
                "normalisation inside tf.cond or a tf.function, as gradient_accumulation_steps "
                "does. Do without that, or use --gpu 1."
            ) from None
        losses, outputs = zip(*strategy.experimental_local_results(results), strict=True)
        loss = tf.reduce_sum(tf.cast(tf.stack(losses), tf.float32) * weights)
        return loss, tf.concat(outputs, axis=0)[:n_rows]

    return learn


def _follow_first_device(strategy: tf.distribute.Strategy, variables: list[tf.Variable]) -> None:
    """The first device's state is all that a checkpoint holds, so every epoch starts from it."""
    for variable in variables:
        first, *others = strategy.experimental_local_results(variable)
        for device, copy in enumerate(others, 1):
            # With the same seed, each device would drop the same units from its rows.
            is_seed = "seed_generator_state" in first.name
            copy.assign(first + [device * _SEED_STRIDE, 0] if is_seed else first)


def _outside_the_trace(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """A step may make variables, as metrics do, and a trace cannot copy one to a second device."""
    with tf.init_scope():
        return create(**options)


def _advice() -> str:
    has_libraries = any(metadata.distributions(name="nvidia-cudnn-cu12"))
    return gpu_advice({12: _INSTALL}, 12 if has_libraries else None)


def _missing_gpus(gpus: float) -> str | None:
    found = len(tf.config.list_physical_devices("GPU"))
    return cards.missing_gpus(f"TensorFlow {tf.__version__}", found, gpus, _advice)


def _cap_memory(gpus: float) -> None:
    megabytes = cards.memory_share(gpus, cards.card_bytes()) // 2**20
    limit = tf.config.LogicalDeviceConfiguration(memory_limit=megabytes)
    card = tf.config.list_physical_devices("GPU")[0]
    try:
        tf.config.set_logical_device_configuration(card, [limit])
    except RuntimeError:
        raise cards.limited_too_late("TensorFlow", gpus) from None


def _writable_map(array: np.ndarray) -> np.ndarray | None:
    # DLPack refuses read-only memory. A copy-on-write map shares its pages until one is written.
    whole = array.base if isinstance(array.base, np.memmap) else array
    if not isinstance(whole, np.memmap) or whole.filename is None or array.size == 0:
        return None
    is_part = isinstance(whole.base, np.ndarray) or array.nbytes != whole.nbytes
    if is_part or not array.flags.c_contiguous or whole.offset % _TENSOR_ALIGNMENT:
        return None
    return np.memmap(whole.filename, array.dtype, "c", whole.offset, array.shape)
