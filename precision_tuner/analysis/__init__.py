"""Measure what values a model holds, and propose the nodes to keep in fp32."""
