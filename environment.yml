# A conda environment for cgplugin. After activating it, run: pip install .
name: cgplugin
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
