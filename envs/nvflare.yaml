# An environment for cells, to name with `python:` in a run. From the checkout:
#   micromamba create -p .venv-nvflare -f envs/nvflare.yaml && .venv-nvflare/bin/python -m pip install --no-deps .
name: fltest-nvflare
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
      - nvflare==2.9.0
