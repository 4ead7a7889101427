"""The hyperparameters of a transformer, with their defaults and rules."""

from tuneyard.models.settings import COUNT, NOT_NEGATIVE, POSITIVE, Settings, is_count, number

SETTINGS = Settings(
    lr=(1e-4, POSITIVE),
    batch_size=(32, COUNT),
    warmup=(0.1, number("a fraction of all steps, from 0 to 1", lambda value: 0 <= value <= 1)),
    weight_decay=(0.01, NOT_NEGATIVE),
    lora=(0, number("a rank, or 0 for none", lambda value: value == 0 or is_count(value), int)),
    lr_factor=(1.0, POSITIVE),
)
