# The README's commands on real machines, from the slim distribution.
name: Systems
on: [push, pull_request, workflow_dispatch]

jobs:
  commands:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, windows-11-arm, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "./packaging/slim[cpu]" pytest
      - run: onnxprof doctor
      - run: python -m pytest --noconftest tests/systems/natively.py
