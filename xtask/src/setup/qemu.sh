#!/bin/sh
# Starts the QEMU that is unpacked beside this folder, with its own modules and firmware.
usr=$(dirname "$0")/../qemu/usr
export QEMU_MODULE_DIR="$usr/lib/x86_64-linux-gnu/qemu"
exec "$usr/bin/qemu-system-x86_64" -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
