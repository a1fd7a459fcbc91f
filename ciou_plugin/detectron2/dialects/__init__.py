"""Detectron2's two kinds of config, YAML and LazyConfig, behind one interface."""
