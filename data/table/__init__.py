"""Tables for the Keras models: from raw rows to arrays, and from outputs to predictions."""
