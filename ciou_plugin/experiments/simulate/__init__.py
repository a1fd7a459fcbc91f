"""The DIoU paper's experiment: gradient descent on single boxes, with no network in the way."""
