name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.targets }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: test-full }
          - { python: "3.12", targets: test-full JAX=0.12.1 }
          - { python: "3.13", targets: test-full JAX=0.11.2 }
          - { python: "3.13", targets: test-full }
          - { python: "3.13", targets: test PYTEST_ADDOPTS=--optimize }
          - { python: "3.13", targets: lint book test-install }
          - { python: "3.13", targets: test-gpu-compile }
          - { python: "3.13", targets: test-tpu-compile }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }}
