"""Find many jobs, skip the unchanged, and run the rest here or on Ray."""
