# Detectron2 on a recent torch.
name: ciou-detectron2
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.10
  - torchvision
  - detectron2=0.6
  - numba
  - py-opencv  # for 16-bit colour images, and for Detectron2's rotations and drawing
  - scipy
  - onnx
  - onnxruntime * *cpu
  - setuptools<81
  - pip
variables:
  OPENCV_FOR_OPENMP_DYNAMIC_DISABLE: "1"
