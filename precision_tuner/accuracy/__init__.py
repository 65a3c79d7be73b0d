"""The fp32 reference, and the gate that a candidate's outputs must pass."""
