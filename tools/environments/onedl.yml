# The maintained fork of MMDetection, on a recent torch.
name: ciou-onedl
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch=2.10
  - torchvision
  - mmcv=2.2.0
  - numba
  - numpy=2.2  # the newest that OpenCV 4.12 accepts
  - pycocotools
  - scipy
  - shapely
  - onnx
  - onnxruntime * *cpu
  - setuptools<81
  - pip
  - pip:
      - onedl-mmdetection==3.5.1
      - onedl-mmengine==0.10.12  # installs over the mmengine that mmcv brings
variables:
  OPENCV_FOR_OPENMP_DYNAMIC_DISABLE: "1"
