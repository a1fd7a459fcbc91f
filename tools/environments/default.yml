# Both hosts, unpatched, at versions that their makers support. A machine with an NVIDIA driver gets CUDA builds.
name: ciou-default
channels:
  - conda-forge
dependencies:
  - python=3.10
  - pytorch=2.1.2
  - torchvision=0.16
  - mmcv=2.1.0
  - mmdet=3.3.0
  - mmengine=0.10.7
  - detectron2=0.6
  - numba
  - numpy=1.26
  - onnx
  - onnxruntime * *cpu  # PyPI's loads the system's libstdc++, and OpenCV then fails to import
  - setuptools<81  # both hosts import pkg_resources
  - pip
  - pip:  # what MMDeploy really needs
      - aenum
      - multiprocess
      - prettytable
      - fire  # and what SAHI does
pip-without-dependencies:  # for tests only. tools/run.py reads this list, and conda skips it.
  - mmdeploy==1.3.1  # it pins a protobuf that it does not need
  - sahi==0.12.8  # the benchmark's peer for tiles. It asks for an OpenCV that would replace conda's
variables:
  # Without this, OpenCV turns on OpenMP's dynamic teams and torch's convolution backward hangs on a busy machine.
  OPENCV_FOR_OPENMP_DYNAMIC_DISABLE: "1"
