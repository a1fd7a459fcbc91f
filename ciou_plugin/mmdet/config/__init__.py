"""Reading and rewriting MMDetection's configs."""
