"""Comparing, tuning, simulating, and the demo."""
