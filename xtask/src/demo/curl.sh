#!/bin/sh
# Node ports are for outside clients, so curl runs on the lab's.
exec nsenter --net="$LAB_CLIENT" "$LAB_CURL" "$@"
