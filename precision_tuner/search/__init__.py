"""Propose candidates, evaluate them, and choose the winner."""
