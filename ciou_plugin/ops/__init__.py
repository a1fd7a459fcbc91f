"""Box losses and NMS. Imports no host."""
