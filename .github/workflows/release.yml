name: Wheels and binaries

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-14, windows-2022]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup update stable
      - name: Build the command, and run the main job
        run: |
          cargo install --locked --features wgpu --path . --root dist
          dist/bin/tritpack convert testdata/bitnet --format bitcos,tq1_0,iq2_bn --verify -o out
      - name: Build the wheel, and run the main job
        run: |
          pip install 'maturin[zig]'
          scripts/build-wheel
          pip install dist/*.whl
          python -c 'import tritpack; tritpack.convert("testdata/bitnet", "out", verify=True)'
      - uses: actions/upload-artifact@v4
        with:
          name: tritpack-${{ matrix.os }}
          path: |
            dist/bin
            dist/*.whl
