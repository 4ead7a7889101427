import numpy as np
import pytest

from tuneyard.errors import InputError
from tuneyard.models.keras.model import KerasModel

pytestmark = pytest.mark.slow


def model_of(build):
    return type("Mine", (KerasModel,), {"build": build})


def subclassed(self, config):
    """Has state, randomness, a regulariser, and constants drawn from the seed and the config."""
    import keras

    class Net(keras.Model):
        def __init__(self, n_inputs, n_outputs):
            super().__init__()
            self.mix = np.random.normal(size=(n_inputs, 8)).astype("float32") * config["lr"] * 50
            self.norm = keras.layers.BatchNormalization()
            self.drop = keras.layers.Dropout(0.3)
            self.out = keras.layers.Dense(n_outputs, kernel_regularizer="l2")

        def call(self, x, training=False):
            return self.out(self.drop(self.norm(keras.ops.matmul(x, self.mix))))

    return Net(self.n_inputs, self.n_outputs)


def with_train_step(self, config):
    """Brings a second optimizer, and noise from Keras's global generator."""
    import keras
    import tensorflow as tf

    class Noisy(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                outputs = self(x + keras.random.normal(tf.shape(x), stddev=0.1), training=True)
                loss = self.compute_loss(y=y, y_pred=outputs)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply(gradients[:1], self.trainable_weights[:1])
            for_bias.apply(gradients[1:], self.trainable_weights[1:])
            return self.compute_metrics(x, y, outputs)

    for_bias = keras.optimizers.Adam(config["lr"])
    return Noisy([keras.layers.Dense(self.n_outputs)])


@pytest.mark.parametrize("build", [subclassed, with_train_step])
def test_own_model_learns_repeats_resumes_and_predicts(
    request, new_trainer, sizes, history, val_frame, tmp_path, build
):
    from tuneyard.models.table.predictor import TablePredictor

    if build is with_train_step:
        request.getfixturevalue("tf")
    model, config = model_of(build), {"lr": 0.02}
    used = new_trainer(sizes, model)
    history(used, {"lr": 0.001}, seed=7, epochs=1)
    used.start(config, 1, 3)
    embedding = used.learners[0].snapshot()[0]
    unbroken = [used.train_epoch(1), used.train_epoch(2)]
    used.save(tmp_path / "checkpoint")
    unbroken.append(used.train_epoch(3))
    assert unbroken[-1]["loss"] < unbroken[0]["loss"]
    assert len(embedding) >= 80 and not np.allclose(used.learners[0].snapshot()[0], embedding)

    new = new_trainer(sizes, model)
    assert history(new, config, seed=1, epochs=1) == unbroken[:1]
    new.load(tmp_path / "checkpoint")
    assert new.train_epoch(3) == unbroken[2]

    new.export(tmp_path / "best")
    predicted = TablePredictor(tmp_path / "best", model).predict(val_frame)
    assert (predicted["prediction"] == val_frame["size"]).mean() == unbroken[2]["val_accuracy"]
    with pytest.raises(InputError, match="built by the class Mine"):
        TablePredictor(tmp_path / "best")


def test_subclass_that_keeps_build_trains_like_the_built_in(new_trainer, sizes, history):
    same = history(new_trainer(sizes, type("Same", (KerasModel,), {})), {"layers": [8]})
    assert same[-1] == pytest.approx(history(new_trainer(sizes), {"layers": [8]})[-1], rel=1e-4)


def test_own_loss_trains_with_the_trials_optimizer_and_val_loss_stays_plain(
    keras, new_trainer, amounts, history
):
    def build(self, config):
        model = KerasModel.build(self, config)
        model.compile(
            loss=lambda y, predicted: 1000 + keras.losses.mean_squared_error(y, predicted)
        )
        return model

    config = {"layers": [8], "lr": 0.03, "optimizer": "SGD"}
    own = history(new_trainer(amounts, model_of(build)), config)[-1]
    plain = history(new_trainer(amounts), config)[-1]
    assert own["loss"] == pytest.approx(plain["loss"] + 1000, abs=0.01)
    assert own["val_loss"] == pytest.approx(plain["val_loss"], rel=1e-4)


def test_regularisers_and_added_losses_count_in_the_loss(keras, new_trainer, amounts, history):
    class Penalty(keras.Layer):
        def call(self, x):
            self.add_loss(keras.ops.sum(x * 0) + 100)
            return x

    def build(self, config):
        out = keras.layers.Dense(1, bias_regularizer=lambda bias: keras.ops.sum(bias * 0) + 1000)
        return keras.Sequential([Penalty(), out])

    assert 1100 < history(new_trainer(amounts, model_of(build)), {}, epochs=1)[0]["loss"] < 1110


def test_batch_statistics_never_see_padding(keras, new_trainer, amounts, history):
    from tuneyard.data.table.rows import TableData
    from tuneyard.models.keras.trainer import shuffled_batches

    def build(self, config):
        norm = keras.layers.BatchNormalization(momentum=0.0)
        return keras.Sequential([norm, keras.layers.Dense(1)])

    trainer = new_trainer(amounts, model_of(build))
    history(trainer, {"batch_size": 400}, epochs=1)
    numbers = TableData.read(amounts).train.numbers("standard")
    last = shuffled_batches(len(numbers), 400, 0, 1)[-1, : len(numbers) % 400]
    np.testing.assert_allclose(
        trainer.learners[0].snapshot()[2], numbers[last].mean(axis=0), atol=1e-6
    )


def test_jax_names_the_backend_for_a_model_that_needs_tensorflow(keras, new_trainer, amounts):
    if keras.backend.backend() != "jax":
        pytest.skip("JAX only")
    stepping = type("Stepping", (keras.Sequential,), {"train_step": lambda self, data: {}})

    class Unseeded(keras.Layer):
        def call(self, x, training=False):
            return x + keras.random.normal(x.shape) if training else x

    for error, build in {
        InputError: lambda self, config: stepping([keras.layers.Dense(1)]),
        ValueError: lambda self, config: keras.Sequential([Unseeded(), keras.layers.Dense(1)]),
    }.items():
        with pytest.raises(error, match="--backend tensorflow"):
            new_trainer(amounts, model_of(build)).start({}, 0, 1)


def test_own_optimizer_is_used(keras, new_trainer, amounts, history):
    def build(self, config):
        model = KerasModel.build(self, config)
        model.compile(keras.optimizers.SGD(0.0))
        return model

    first, second = history(new_trainer(amounts, model_of(build)), {"layers": []})
    assert first["val_loss"] == second["val_loss"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda k, n: None, "Mine.build must return a keras.Model"),
        (lambda k, n: k.Sequential([k.layers.Dense(7)]), r"shape \(7,\).*needs 3 outputs"),
        (lambda k, n: k.Sequential([k.Input((n + 1,)), k.layers.Dense(3)]), "self.n_inputs"),
        (lambda k, n: k.Sequential([k.layers.Dense(3, "softmax")]), "must return logits"),
        (lambda k, n: k.Model(x := k.Input((n,)), [x * 2, x * 3]), "one matrix"),
    ],
)
def test_unfit_model_is_refused_with_the_fix(keras, new_trainer, sizes, build, message):
    trainer = new_trainer(sizes, model_of(lambda self, config: build(keras, self.n_inputs)))
    with pytest.raises(InputError, match=message):
        trainer.start({}, 0, 1)
