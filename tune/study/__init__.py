"""The record of a study on disk: its definition, runs and weights."""
