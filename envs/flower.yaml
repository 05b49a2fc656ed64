# An environment for cells, to name with `python:` in a run. From the checkout:
#   micromamba create -p .venv-flower -f envs/flower.yaml && .venv-flower/bin/python -m pip install --no-deps .
name: fltest-flower
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu>=2.4
  - hypothesis>=6.100
  - numpy>=1.26
  - pillow>=10
  - psutil>=5.9
  - pydantic>=2.11
  - safetensors>=0.4
  - pip
  - pip:
      - flwr[simulation]==1.42.0
