"""MLflow, derived from the study."""
