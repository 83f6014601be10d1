rockspec_format = '3.0'
package = 'vshard'
version = '0.1.42-1' -- That of the tarantool/vshard it stands in for, which applications pin.

-- `luarocks make` builds the checkout and ignores this. For `luarocks build`, put a clone's URL.
source = { url = 'git+file:///path/to/vshard-rs' }

description = {
    summary = 'Sharding for Tarantool: an independent implementation of vshard, in Rust',
    detailed = [[
        Routers and storages that take the configs of tarantool/vshard and speak its protocol.
        The router also runs in LuaJIT and Lua 5.4.
        Building needs Rust and GNU make.
    ]],
    license = 'BSD-2-Clause',
    labels = { 'tarantool', 'database', 'sharding' },
}

supported_platforms = { 'linux' }

dependencies = { 'lua >= 5.1, ~= 5.2, ~= 5.3, < 5.5' }

-- The Makefile installs all of lua/, so there is no list of modules to keep.
build = {
    type = 'make',
    build_target = 'rock-files',
    variables = { LUA_INCDIR = '$(LUA_INCDIR)' },
    -- Nothing is written in C, but LuaRocks warns when this is not passed.
    build_variables = { CFLAGS = '$(CFLAGS)' },
    install_variables = { LUADIR = '$(LUADIR)', LIBDIR = '$(LIBDIR)', BINDIR = '$(BINDIR)' },
}
