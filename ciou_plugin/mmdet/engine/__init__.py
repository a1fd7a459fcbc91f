"""Training and predicting with MMDetection, behind the host protocol."""
