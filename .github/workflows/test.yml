name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          # The tests build the last release from the history.
          fetch-depth: 0
      - name: Load the modules that the lab needs
        run: sudo modprobe --all br_netfilter overlay tun veth vxlan
      # Set-up takes LLVM and the guests' kernels from Debian 12. The tests make namespaces and cgroups.
      - name: Test
        run: >-
          docker run --rm --init --privileged --cgroupns=host
          --volume "$PWD:/nodeport" --workdir /nodeport
          --env GIT_CONFIG_PARAMETERS="'safe.directory=/nodeport'"
          rust:1.95-bookworm cargo xtask test
