"""Changes to a graph that leave its fp32 results as they are, and make it safer in half precision."""
