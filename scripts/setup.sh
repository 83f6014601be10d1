#!/usr/bin/env bash
# Installs what a job needs and the machine lacks: Debian's packages with apt, the rest in .tools/.
# A tool that is already on PATH is used as it is.
#
#   scripts/setup.sh run | rock | lint | suites | test | fuzz
set -euo pipefail
cd "$(dirname "$0")/.."

STYLUA_VERSION=2.5.2
LANGUAGE_SERVER_VERSION=3.17.1

tools=$PWD/.tools
PATH=$PATH:$tools/bin
packages=()

has() { command -v "$1" >/dev/null; }

say() { echo "setup: $*" >&2; }

fail() {
    say "$@"
    exit 1
}

# want PROGRAM PACKAGE
want() { has "$1" || packages+=("$2"); }

# LuaRocks builds nothing for a Lua whose headers it cannot find.
want_headers() {
    luarocks --lua-version="$1" config variables.LUA_INCDIR &>/dev/null || packages+=("$2")
}

want_for_run() {
    want cc build-essential
    local tarantool=${TARANTOOL:-tarantool}
    if [ "$tarantool" = tarantool ]; then
        # Debian's package enables no instance, so installing it leaves no server running.
        want tarantool tarantool
    else
        has "$tarantool" || fail "TARANTOOL is '$tarantool', which is not a program"
    fi
}

want_for_rock() {
    want cc build-essential
    want luarocks luarocks
    want zip zip
    want lua5.1 lua5.1
    want lua5.4 lua5.4
    want_headers 5.1 liblua5.1-0-dev
    want_headers 5.4 liblua5.4-dev
}

want_for_lint() {
    want cc build-essential
    want luacheck lua-check
}

want_for_suites() {
    want_for_run
    want_for_rock
    want luajit luajit
    want promtool prometheus
    python3 -c 'import ensurepip' &>/dev/null || packages+=(python3-venv)
}

install_packages() {
    [ ${#packages[@]} -gt 0 ] || return 0
    mapfile -t packages < <(printf '%s\n' "${packages[@]}" | sort -u)
    has apt-get || fail "please install what Debian calls: ${packages[*]}"
    local root=(env)
    if [ "$(id -u)" != 0 ]; then
        has sudo || fail "please run as root: apt-get install ${packages[*]}"
        root=(sudo env)
    fi
    local apt=("${root[@]}" DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    say "installing ${packages[*]}"
    # One stale source fails the update, though the others may have all that is needed.
    "${apt[@]}" update || say 'apt-get update failed; trying the package lists at hand'
    local had_prometheus=
    has prometheus && had_prometheus=yes
    "${apt[@]}" install --yes --no-install-recommends "${packages[@]}" >/dev/null
    # Only promtool is wanted, but where systemd runs, its package also starts a server.
    if [ -z "$had_prometheus" ] && has prometheus && [ -d /run/systemd/system ]; then
        "${root[@]}" systemctl disable --now prometheus
    fi
}

install_rust_components() {
    cargo fmt --version &>/dev/null || rustup component add rustfmt
    cargo clippy --version &>/dev/null || rustup component add clippy
}

# npm has it ready-made; compiling it takes minutes.
install_stylua() {
    has stylua && return
    say "installing StyLua $STYLUA_VERSION"
    mkdir -p "$tools/bin"
    if has npm && npm install --silent --prefix "$tools/npm" \
        "@johnnymorganz/stylua-bin@$STYLUA_VERSION"; then
        ln -sf ../npm/node_modules/.bin/stylua "$tools/bin/stylua"
    else
        cargo install --locked --debug --root "$tools" --features luajit "stylua@$STYLUA_VERSION"
    fi
}

# Without micromamba there is no way to get it; check-types.sh says what follows from that.
install_language_server() {
    if has lua-language-server || ! has micromamba; then
        return
    fi
    say "installing lua-language-server $LANGUAGE_SERVER_VERSION"
    rm -rf "$tools/luals"
    micromamba create --quiet --yes --prefix "$tools/luals" --channel conda-forge \
        "lua-language-server=$LANGUAGE_SERVER_VERSION"
    mkdir -p "$tools/bin"
    ln -sf ../luals/bin/lua-language-server "$tools/bin/lua-language-server"
}

install_lint_tools() {
    install_rust_components
    install_stylua
    install_language_server
}

install_python_connector() {
    "$tools/venv/bin/python" -c 'import tarantool' &>/dev/null && return
    say "installing Tarantool's Python connector"
    python3 -m venv --clear "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --disable-pip-version-check tarantool
}

install_cargo_fuzz() {
    cargo fuzz --version &>/dev/null || cargo install --locked --root "$tools" cargo-fuzz
}

has cargo || fail 'cargo is not on PATH: install Rust first'

case ${1:-} in
run | rock)
    "want_for_$1"
    install_packages
    ;;
lint)
    want_for_lint
    install_packages
    install_lint_tools
    ;;
suites)
    want_for_suites
    install_packages
    install_python_connector
    ;;
test)
    # One apt run for both of the jobs that follow.
    want_for_lint
    want_for_suites
    install_packages
    ;;
fuzz)
    want c++ build-essential
    want pkg-config pkg-config
    pkg-config --exists lua5.4 &>/dev/null || packages+=(liblua5.4-dev)
    install_packages
    install_cargo_fuzz
    ;;
*) fail "usage: $0 run | rock | lint | suites | test | fuzz" ;;
esac
