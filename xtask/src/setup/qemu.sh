#!/bin/sh
# Starts the QEMU of this script's name that is unpacked beside this folder, with its own modules and firmware.
name=${0##*/}
usr=$(dirname "$0")/../$name/usr
QEMU_MODULE_DIR="$usr/lib/$(uname -m)-linux-gnu/qemu"
export QEMU_MODULE_DIR
exec "$usr/bin/$name" -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
