"""The public functions, and the settings and files that they share."""
