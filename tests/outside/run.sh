#!/bin/sh
# Runs other projects' own suites under luatest, against the module that is built here.
#
#   run.sh check                    fails unless all that `make test-all` takes is there
#   run.sh crud [ARGUMENT...]       crud's suite; the arguments are luatest's
#   run.sh tarantool [ARGUMENT...]  Tarantool's tests that use vshard
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)

fail() {
    echo "$1" >&2
    exit 1
}

# MAJOR.MINOR
is_at_least() {
    "$tarantool" -e "local major, minor = _TARANTOOL:match('^(%d+)%.(%d+)')
        os.exit(major * 100 + minor >= ${1%.*} * 100 + ${1#*.} and 0 or 1)"
}

# VARIABLE FILE WHAT: the variable names a directory that has the file.
need_directory() {
    value=$(printenv "$1") || fail "$1 is not set: it names $3."
    [ -f "$value/$2" ] || fail "$1 does not name $3: there is no $value/$2."
    export "$1=$(cd "$value" && pwd)"
}

# VARIABLE MODULE...: the variable is a Lua search path that finds the modules.
need_modules() {
    variable=$1
    shift
    value=$(printenv "$variable") || fail "$variable is not set: it is a Lua search path for $*."
    for module; do
        search="package.searchpath('$module', os.getenv('$variable'))"
        "$tarantool" -e "os.exit($search and 0 or 1)" ||
            fail "$variable does not find the module $module: it is $value"
    done
}

need_crud() {
    need_directory CRUD_SOURCE test/helper.lua 'a checkout of crud'
    need_directory CRUD_LUATEST_SOURCE bin/luatest "a checkout of the luatest in crud's deps.sh"
    need_modules CRUD_LUA_PATH crud errors
    need_modules DDL_LUA_PATH ddl
}

need_tarantool() {
    need_directory TARANTOOL_SOURCE test/config-luatest/vshard_test.lua "Tarantool's source"
    need_directory LUATEST_SOURCE bin/luatest 'a checkout of luatest'
}

# DIRECTORY LUATEST SEARCH_PATH ARGUMENT...
run_luatest() {
    cd "$1"
    luatest=$2
    # luatest empties VARDIR, and the names of its sockets there must be short.
    scratch=$(mktemp -d /tmp/vshard.XXXXXX)
    export VARDIR="$scratch/t"
    # Some tests run `tarantool` by that name, and luatest takes a file of any other for a script.
    cp "$tarantool" "$scratch/tarantool"
    export PATH="$scratch:$PATH"
    export TT_PRELOAD="$root/tests/outside/preload.lua"
    export OUTSIDE_LUA_PATH=
    for directory in "$root/lua" "$PWD" "$luatest"; do
        OUTSIDE_LUA_PATH="$OUTSIDE_LUA_PATH$directory/?.lua;$directory/?/init.lua;"
    done
    OUTSIDE_LUA_PATH=$OUTSIDE_LUA_PATH$3
    export LUA_CPATH="$root/build/5.1/?.so;;"
    shift 3
    # These suites skip their tests if vshard does not load, and would take one from `.rocks`.
    found=$(tarantool -e "require('vshard') print(package.search('vshard')) os.exit()")
    [ "$found" = "$root/lua/vshard/init.lua" ] || fail "In $PWD, vshard is $found and not ours."
    "$scratch/tarantool" "$luatest/bin/luatest" -v "$@" || fail "The logs are in $VARDIR."
    rm -rf "$scratch"
}

tarantool=$(command -v "${TARANTOOL:-tarantool}") || fail 'TARANTOOL does not name a program.'
tarantool=$(realpath "$tarantool")
is_at_least 3.0 || fail "TARANTOOL must name Tarantool 3, and $tarantool is not."

suite=${1:-}
[ $# -eq 0 ] || shift
case $suite in
check)
    need_directory VSHARD_UPSTREAM vshard/init.lua 'a checkout of upstream vshard'
    need_modules EXPIRATIOND_LUA_PATH expirationd
    need_modules SHARDED_QUEUE_LUA_PATH sharded_queue.storage.tubes
    need_crud
    need_tarantool
    ;;
crud)
    need_crud
    echo "SKIPPED test_non_existent_bucket_id: it expects upstream's wording of an error."
    echo 'SKIPPED many_operations_errors: it expects batches to fail while buckets move.'
    set -- "$@" --exclude '%.test_non_existent_bucket_id$' --exclude '^many_operations_errors%.'
    run_luatest "$CRUD_SOURCE" "$CRUD_LUATEST_SOURCE" "$CRUD_LUA_PATH;$DDL_LUA_PATH" "$@"
    ;;
tarantool)
    need_tarantool
    # shellcheck disable=SC2046 # No file there has a space in its name.
    [ $# -gt 0 ] ||
        set -- $(cd "$TARANTOOL_SOURCE" && grep -l vshard test/config-luatest/*_test.lua)
    if ! is_at_least 3.8; then
        echo 'SKIPPED vshard.test_fixed_masters: before Tarantool 3.8 it expects exactly the'
        echo 'options of an old vshard, and fails with upstream 0.1.42 too.'
        set -- "$@" --exclude 'vshard%.test_fixed_masters$'
    fi
    run_luatest "$TARANTOOL_SOURCE" "$LUATEST_SOURCE" '' "$@"
    ;;
*)
    fail 'Usage: run.sh check | crud [ARGUMENT...] | tarantool [ARGUMENT...]'
    ;;
esac
