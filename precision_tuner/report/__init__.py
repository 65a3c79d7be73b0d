"""Show progress and results, and record the evidence."""
