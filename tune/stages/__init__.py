"""What a study runs next. Stages read the record alone, and know nothing of Ray."""
