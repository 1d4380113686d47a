name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        # Steps that share a build share a job.
        steps: [tests programs cpus loom, ranks wgpu python, platforms lint]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: rust:1-bookworm
      # strace, and the tests that make namespaces, need this.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: |
          apt-get update && apt-get install -y python3-venv
          rustup component add clippy rustfmt
      - run: .ci/run ${{ matrix.steps }}
