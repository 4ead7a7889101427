"""Runs the trials that a search folder still lacks, on Ray Tune."""
