name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept this run as the baseline. Commit the files from its artifact.
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  gate:
    strategy:
      fail-fast: false
      matrix:
        target: [sm70, sm120]
    runs-on: [self-hosted, "${{ matrix.target }}"]
    concurrency: nightly-${{ matrix.target }}
    timeout-minutes: 120
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4

      # A cache entry never changes, so each night saves a new one and restores the latest.
      - uses: actions/cache/restore@v4
        with:
          path: baselines/*/history
          key: history-${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-${{ matrix.target }}-

      - name: Install the CUDA 12.6 build of torch, the last with sm70 code
        if: matrix.target == 'sm70'
        env:
          INDEX: ${{ vars.TORCH_CU126_INDEX }}
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --constraint constraints.txt torch \
            --index-url "${INDEX:?set the variable TORCH_CU126_INDEX to the index of torch for CUDA 12.6}"

      - name: Check, time and compare
        env:
          MODE: ${{ inputs.accept && '--benchmark-save=nightly' || '--benchmark-compare' }}
        run: make bench ARGS="-m $TARGET $MODE --benchmark-autosave --junitxml=junit.xml"

      - if: failure()
        run: .venv/bin/quantbench doctor

      - if: always()
        uses: actions/cache/save@v4
        with:
          path: baselines/*/history
          key: history-${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}

      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly-${{ matrix.target }}
          path: |
            baselines
            junit.xml
