name: Check result folders

on:
  pull_request:
    paths: ["bench/results/**"]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      # The checker is built from the base branch, so nothing of the pull request is run.
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: proposed
          fetch-depth: 2
          persist-credentials: false
      - name: Build the checker
        working-directory: base
        run: |
          rustup update stable && rustup default stable
          cargo build --locked -p strata-bench
      - name: Check the folders that this pull request changes
        working-directory: proposed
        run: bash ../base/harness/scripts/check-changed.sh ../base/target/debug/strata-bench HEAD^1
