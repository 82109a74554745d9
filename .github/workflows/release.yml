name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        # The older Ubuntu, since the programs need at least the C library that they were built with.
        system: [ubuntu-22.04, windows-2022]
        backend: [cuda, hip]
    runs-on: ${{ matrix.system }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: |
          rustup toolchain install 1.95.0 --profile minimal
          rustup default 1.95.0
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.backend == 'hip' && runner.os == 'Linux'
        with:
          init-shell: none
      - name: Install HIP's runtime
        if: matrix.backend == 'hip' && runner.os == 'Linux'
        run: |
          micromamba create --yes --prefix "$RUNNER_TEMP/hip" --channel conda-forge hip-runtime-amd=6.3.3
          # hip-sys looks for this header, which the package lacks, and reads nothing of it.
          mkdir -p "$RUNNER_TEMP/hip/include/hip" && touch "$RUNNER_TEMP/hip/include/hip/hip_runtime_api.h"
          echo "HIP_PATH=$RUNNER_TEMP/hip" >> "$GITHUB_ENV"
      - name: Install the HIP SDK
        if: matrix.backend == 'hip' && runner.os == 'Windows'
        shell: pwsh
        run: |
          $installer = "$env:RUNNER_TEMP\hip-sdk.exe"
          Invoke-WebRequest https://download.amd.com/developer/eula/rocm-hub/AMD-Software-PRO-Edition-25.Q3-Win10-Win11-For-HIP.exe -OutFile $installer
          (Start-Process $installer -ArgumentList -install -PassThru).WaitForExit()
          "HIP_PATH=$env:ProgramFiles\AMD\ROCm\6.4" >> $env:GITHUB_ENV
      - run: .ci/package ${{ matrix.backend }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}-${{ matrix.backend }}
          path: target/dist/*

  publish:
    if: github.ref_type == 'tag'
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --title "$GITHUB_REF_NAME" strata-*
