#!/bin/sh
# Checks the type annotations of lua/ with lua-language-server.
set -eu
cd "$(dirname "$0")/.."

if ! command -v lua-language-server >/dev/null; then
    reason='lua-language-server is not on PATH, nor is micromamba, which would install it'
    if [ "${CI:-}" = true ]; then
        echo "The Lua type check cannot run: $reason." >&2
        exit 1
    fi
    echo "SKIPPED the Lua type check: $reason." >&2
    exit 0
fi

exec lua-language-server --check="$PWD/lua" --checklevel=Warning --configpath="$PWD/.luarc.json" \
    --logpath="$PWD/build/luals/log" --metapath="$PWD/build/luals/meta"
