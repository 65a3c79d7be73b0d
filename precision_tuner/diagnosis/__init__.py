"""Say why a plan or an engine is wrong."""
