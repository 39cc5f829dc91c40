"""The program behind scripts/trace-journal."""
