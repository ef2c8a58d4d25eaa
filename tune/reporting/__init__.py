"""What people read: the live table, the summary, the advice and the report."""
