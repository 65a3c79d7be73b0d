"""Evaluate a plan in a worker, and store the result."""
