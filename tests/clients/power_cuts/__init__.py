"""The program behind scripts/power-cuts."""
