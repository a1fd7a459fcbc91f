"""Reading and rewriting Detectron2's two formats of config, YAML and LazyConfig."""
