"""Thin `ray.tune.Trainable` classes around the trainers in `models`."""
