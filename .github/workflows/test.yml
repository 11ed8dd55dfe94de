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
