# No host: the newest torch, Triton, other ONNX runtimes, and the fastest peers for the benchmark.
name: ciou-core
channels:
  - conda-forge
dependencies:
  - python=3.11
  - nodejs=22  # for onnxruntime-web, which tools/runtimes installs with npm
  - pip
  - pip:
      - torch==2.14.1
      - torchvision==0.29.1
      - lsnms==0.5.*
      - pycocotools
      - onnx
      - onnxruntime
      - onnxscript
      - opencv-python-headless==5.*
      - py-rattler==0.30.0  # to test tools/environments/install.py
pip-without-dependencies:  # for tests only. tools/run.py reads this list, and conda skips it.
  - openvino  # without its telemetry
