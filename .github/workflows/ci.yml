name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      # Debian, whose kernel the guest boots, and the Rust whose rustdoc the snapshot reads.
      image: rust:1.95.0-bookworm
      # The tests make network and mount namespaces.
      options: --privileged --shm-size 2g
    steps:
      - uses: actions/checkout@v5
        with:
          # The tests build an earlier release, and cargo cannot install from a shallow repository.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # The checkout belongs to the runner's user, and the container runs as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run

  oldest-rust:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    # The `rust-version` of Cargo.toml.
    container: rust:1.89.0-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: cargo check --locked --workspace --all-features --all-targets

  semver:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: rust:1.95.0-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # The first release's verbs provider needs these to build.
      - run: apt-get update && apt-get install --yes cmake libclang-dev
      - run: cargo install --locked --debug cargo-semver-checks@0.51.0
      - run: >-
          cargo semver-checks --workspace --all-features --baseline-rev cdf2568
          --exclude ferrofab-collective --exclude ferrofab-ofi-sys --exclude ferrofab-verbs-sys
