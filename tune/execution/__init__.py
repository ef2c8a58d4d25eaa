"""Runs what the stages ask for, on Ray Tune or in this process."""
