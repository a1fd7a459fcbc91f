"""Operations that a tracer can record for any number of boxes, and that ONNX has standard operators for."""
