#!/bin/sh
# Prints the oldest glibc that can load all of the given binaries.
set -eu
objdump -p "$@" | sed -n 's/.* GLIBC_\([0-9][0-9.]*\)$/\1/p' | sort -V | tail -n 1 | grep .
