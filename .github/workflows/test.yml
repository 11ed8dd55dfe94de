name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - run: cargo fmt --check
      - run: cargo clippy --locked --workspace --all-targets -- -D warnings
      - run: cargo test --locked --workspace --no-fail-fast

      # Wine has no catalog, so only this step finds the provider the way that programs do.
      - name: NetworkDirect, through the Winsock catalog
        if: runner.os == 'Windows' && !cancelled()
        env:
          IGNIS_RDMA_PROVIDER: networkdirect
          IGNIS_RDMA_ADDR: 127.0.0.1
        run: |
          cargo build --locked -p ignis-cli -p ignis-nd-provider
          # A copy, since cargo may replace the DLL while it is loaded.
          mkdir "$RUNNER_TEMP/nd"
          cp target/debug/{ignis.exe,ignis_nd_provider.dll} "$RUNNER_TEMP/nd"
          ignis=$RUNNER_TEMP/nd/ignis.exe
          "$ignis" nd install
          "$ignis" info
          cargo test --locked --workspace --test conformance -- --ignored networkdirect::
          IGNIS_TRANSPORT=rdma cargo test --locked --workspace --test suite
          "$ignis" nd uninstall --json | grep '"removed": true'

  macos:
    runs-on: macos-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy && rustup default 1.95
      - name: Add the loopback addresses that the tests use
        run: for last in $(seq 2 254); do sudo ifconfig lo0 alias "127.0.0.$last" up; done
      - run: cargo clippy --locked --workspace --all-targets -- -D warnings
      - run: cargo build --locked --workspace
      - run: .ci/suites/portable tests

  python:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: python -m pip install . numpy pytest
      - name: An all-reduce between two processes
        run: |
          cat >"$RUNNER_TEMP/total.py" <<'END'
          import ignis
          import numpy as np

          with ignis.Communicator.from_env() as comm:
              data = np.ones(1 << 20)
              comm.all_reduce(data)
              assert (data == 2).all()
          END
          ignis run -n 2 python "$RUNNER_TEMP/total.py"
      - run: python -m pytest -rsfE python/tests/test_rdma.py
      # These tests fork their ranks.
      - if: runner.os != 'Windows'
        run: python -m pytest -rsfE python/tests/test_communicator.py

  oldest-rust:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: >
          rustup toolchain install 1.89 --profile minimal --target aarch64-apple-darwin,x86_64-pc-windows-msvc
          && rustup default 1.89
      - run: cargo check --locked --workspace --all-targets
      - run: cargo check --locked --workspace --target aarch64-apple-darwin --target x86_64-pc-windows-msvc
