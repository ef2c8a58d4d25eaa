"""The text task: single texts and pairs on a BERT-family encoder."""
