"""Experimental-design tables: one training run for each row, on data that is staged once."""
