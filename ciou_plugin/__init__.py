"""Complete-IoU box loss and NMS. Importing this package imports no host, and torch only on first use."""

import os

import lazy_loader

# OpenCV turns on OpenMP's dynamic teams when it loads, and torch's convolution backward then hangs on a busy machine.
os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names in __init__.pyi
