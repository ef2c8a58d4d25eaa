"""What can be classified: the task interface, and its text and graph implementations."""
