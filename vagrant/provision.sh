#!/bin/bash
# Prepares a fresh Debian 12 for `cargo xtask run`. Run it as the user, who needs sudo.
# Usage: provision.sh CHECKOUT
set -euo pipefail
cd "${1:?usage: provision.sh CHECKOUT}"

# Only what it takes to compile xtask, which installs the rest.
sudo apt-get update -qq
sudo env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends \
    ca-certificates curl gcc git libc6-dev

export PATH="$HOME/.cargo/bin:$PATH"
if ! command -v cargo >/dev/null; then
    # The BPF linker must have the same LLVM as rustc, so this is not simply the newest Rust.
    rust_version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
    curl --proto '=https' --fail --silent --show-error --location --retry 3 https://sh.rustup.rs |
        sh -s -- -y --default-toolchain "$rust_version" --profile minimal
fi

cargo xtask setup
cargo xtask build

start_here="cd ${PWD@Q}"
grep -qxF "$start_here" ~/.profile || echo "$start_here" >>~/.profile
