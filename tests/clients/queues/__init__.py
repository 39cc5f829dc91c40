"""The slower checks of share groups, which scripts/test-queues runs."""
