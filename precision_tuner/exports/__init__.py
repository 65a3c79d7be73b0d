"""A policy in the terms of other tools. Each format refuses what it cannot express."""
