"""Finding the best NMS settings for a checkpoint, from one pass of its network."""
