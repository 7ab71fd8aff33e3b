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
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      # A cache entry never changes, so each night saves a new one and restores the latest.
      - uses: actions/cache/restore@v5
        with:
          path: baselines/*/history
          key: history-${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-${{ matrix.target }}-

      # Volta needs torch 2.14 or older, which constraints.txt holds. An old pip misreads torch's index.
      - name: Install the CUDA 12.6 build of torch, the last with sm70 code
        if: matrix.target == 'sm70'
        env:
          INDEX: ${{ vars.TORCH_CU126_INDEX }}
        run: |
          sed -i '/^nvidia-cuda-/d' constraints.txt  # this torch pins the 12.6 wheels, which serve sm70 too
          python3 -m venv .venv
          .venv/bin/pip install --upgrade pip
          .venv/bin/pip install --constraint constraints.txt torch \
            --index-url "${INDEX:?set the variable TORCH_CU126_INDEX to the index of torch for CUDA 12.6}"

      - name: Check, time and compare
        env:
          MODE: ${{ inputs.accept && '--benchmark-save=nightly' || '--benchmark-compare' }}
        run: make bench ARGS="-m $TARGET $MODE --benchmark-autosave --junitxml=junit.xml"

      - name: Require the GPU, since work on a simulated one is no stand-in for times
        run: .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'

      - if: failure()
        run: .venv/bin/quantbench doctor

      - name: Keep the newest 60 runs of history, twice what the gate reads
        if: always()
        run: |
          for history in baselines/*/history; do
            [ -d "$history" ] || continue
            find "$history" -name '*.json' | sort --version-sort | head --lines=-60 | xargs --no-run-if-empty rm --
          done

      - if: always()
        uses: actions/cache/save@v5
        with:
          path: baselines/*/history
          key: history-${{ matrix.target }}-${{ github.run_id }}-${{ github.run_attempt }}

      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: nightly-${{ matrix.target }}
          path: |
            baselines
            junit.xml
