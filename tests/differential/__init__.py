"""Ordinary Ray Tune scripts, each run under Ray and under Tuneyard. See `test_against_ray`."""
