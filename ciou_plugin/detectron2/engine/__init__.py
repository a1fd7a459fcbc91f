"""Training and predicting with Detectron2's own trainers, loaders and checkpoints."""
