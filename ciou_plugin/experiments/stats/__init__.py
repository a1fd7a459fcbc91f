"""Differences in AP and AR, with intervals that cover the choice of seeds and of images."""
