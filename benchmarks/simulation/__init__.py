"""Plays whole studies with the real stages, budget, delivery and worker, on a clock that jumps."""
