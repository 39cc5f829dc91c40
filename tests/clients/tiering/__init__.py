"""The tests of tiered storage against a real S3 server, which `scripts/test-tiering` runs."""
