"""Errors, files, locks, child processes, the cache and the CUDA driver."""
