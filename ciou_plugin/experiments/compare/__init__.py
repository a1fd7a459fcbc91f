"""Comparing losses and NMS on paired seeds: what to train, training it, and what the results say."""
