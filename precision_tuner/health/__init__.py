"""Whether this machine can tune: what is installed on it, and how its TensorRT builds a few tiny graphs."""
