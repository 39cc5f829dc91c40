"""Tests of the image and the Helm chart. They need an engine, so only scripts/test-image and test-chart run them."""
