"""Reading and rewriting Detectron2's two kinds of config, YAML and LazyConfig."""
