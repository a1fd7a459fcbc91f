"""Training and predicting with MMEngine's runner and MMDetection's own pipelines."""
