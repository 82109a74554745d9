name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      CARGO_INCREMENTAL: "0"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: |
          rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt
          rustup default 1.95.0
      - name: Install compilers and Wine
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends g++ gcc-mingw-w64-x86-64-win32 wine wine64
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Cache compiled kernels and models
        uses: actions/cache@v4
        with:
          path: ~/.cache/strata
          # A kernel is stored under a hash of its source, so an older cache is never wrong, only incomplete.
          key: strata-${{ hashFiles('kernels/**', '.ci/run') }}
          restore-keys: strata-
      - run: .ci/run
