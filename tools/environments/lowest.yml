# No host, and the lowest version of everything that pyproject.toml allows.
name: ciou-lowest
channels:
  - conda-forge
dependencies:
  - python=3.10
  - pytorch=2.1.0  # PyPI's brings gigabytes of CUDA libraries
  - torchvision
  - numpy=1.24.0
  - pip
  - pip:
      - av==14.1
      - filelock==3.8
      - hotcoco==1.3
      - jinja2==3
      - lazy-loader==0.4
      - loky==3.4
      - matplotlib==3.7
      - msgspec==0.18.5
      - numba==0.61
      - onnx==1.14
      - onnxruntime==1.16
      - pillow==10.1
      - pyyaml==6
      - requests==2.28
      - rich==13
      - scipy==1.10
      - typer==0.19
      - pycocotools  # for the tests
      - import-linter<2.7  # spares pip a long search for one that accepts this rich
