name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  without-a-gpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: mamba-org/setup-micromamba@v2 # for llama.cpp
        with:
          init-shell: none
      - name: Make room for two builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
