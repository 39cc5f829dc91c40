"""The slower checks of the dashboard in a browser, which scripts/test-dashboard runs."""
