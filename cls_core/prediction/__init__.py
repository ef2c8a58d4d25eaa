"""Uses a saved model: predictions, scores, explanations and comparisons."""
