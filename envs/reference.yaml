# Where cells of reference run under `snakemake --sdm conda`. FLTest itself is linked in.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu>=2.4
  - torchvision>=0.19
  - hypothesis>=6.100
  - numpy>=1.26
  - pillow>=10
  - psutil>=5.9
  - pydantic>=2.11
  - safetensors>=0.4
