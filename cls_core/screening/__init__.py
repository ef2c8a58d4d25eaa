"""Judges by frozen features alone: encoders in the screen, and labels in the audit."""
