"""Searches hyperparameters for `cls_core` with Ray Tune, Optuna and MLflow."""
