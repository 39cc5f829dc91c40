"""The program behind scripts/disk-failures."""
