"""Trained models: their folder, prediction and exports."""
