name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      image: python:3.11-bookworm
      # SYS_ADMIN lets the tests make their network and mount namespaces.
      options: --init --cap-add SYS_ADMIN --security-opt apparmor=unconfined --shm-size 2g
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
