name: Newest JAX

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  package:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: make test-package FULL=--full NEWEST_JAX=999

  # This fails while Flax lags behind JAX. Once it passes, the book's JAX can be raised.
  chapters:
    continue-on-error: true
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - run: make environment
      - run: .venv/main-*/bin/python -m pip install --upgrade jax flax optax
      - run: make test-chapters
