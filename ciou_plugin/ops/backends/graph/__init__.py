"""The NMS in standard ONNX operators: `nms` for any number of boxes, and `fixed` for shapes that never change."""
