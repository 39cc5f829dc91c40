"""Measures Raudal beside Apache Kafka, and writes the tables and plots that the docs show."""
