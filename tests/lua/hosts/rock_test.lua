-- The installed rock, used from outside the checkout in Tarantool, LuaJIT and Lua 5.4.

local Cluster = require('harness.cluster')
local fio = require('fio')
local paths = require('harness.paths')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')

local ROCKSPEC = 'rockspec/vshard-scm-1.rockspec'

local function clean_environment()
    local env = os.environ()
    env.LUA_PATH, env.LUA_CPATH = nil, nil
    return env
end

local function run(argv, dir, env)
    local options = { dir = dir, env = env or clean_environment(), timeout = 550, group = true }
    local output, code = process.run(argv, options)
    t.eq(code, 0, output)
    return output
end

local function new_directory()
    local dir = fio.tempdir()
    t.defer(function()
        fio.rmtree(dir)
    end)
    return dir
end

-- Runs a LuaRocks command that installs the rock in a new tree, and returns the tree.
local function install(lua_version, command, file, dir)
    local tree = new_directory()
    run({ 'luarocks', '--lua-version=' .. lua_version, command, '--tree', tree, file }, dir)
    return tree
end

-- `app.hand_over` makes the master resign, and its replica take over once it has caught up.
local function allow_handover(node, heir)
    node:exec(function(heir_uri)
        function app.hand_over()
            assert(vshard.storage.sync(30))
            box.cfg({ read_only = true })
            require('fiber').create(function()
                require('net.box').connect(heir_uri):eval('box.cfg({ read_only = false })')
            end)
            return true
        end
    end, heir.config.uri)
end

local two_instances = shared(function()
    local cluster = Cluster.start({ replicasets = { 2 } })
    allow_handover(cluster.a1, cluster.a2)
    allow_handover(cluster.a2, cluster.a1)
    return cluster
end)

-- The bucket ids that client.lua should print: Tarantool's own hashes of its keys.
local function expected_hashes()
    local crc32, encode, ids = require('digest').crc32, require('msgpack').encode, {}
    -- Once LuaJIT has compiled it, the literal -0.0 can lose its sign.
    for _, key in ipairs({ 0, -1 / math.huge, 7, -300, 2 ^ 31, 2 ^ 53, 1e19, 1.5, 'key' }) do
        table.insert(ids, crc32(tostring(key)) % 30 + 1)
        table.insert(ids, crc32(type(key) == 'string' and key or encode(key)) % 30 + 1)
    end
    table.insert(ids, crc32('1a2') % 30 + 1)
    table.insert(ids, crc32('\1a\2') % 30 + 1)
    return table.concat(ids, ' ')
end

-- Runs client.lua in a host that knows of the tree alone.
local function works(tree, lua_version, host, ending)
    local cluster, dir, env = two_instances(), new_directory(), clean_environment()
    local share = tree .. '/share/lua/' .. lua_version
    env.LUA_PATH = ('%s/?.lua;%s/?/init.lua'):format(share, share)
    env.LUA_CPATH = ('%s/lib/lua/%s/?.so'):format(tree, lua_version)
    assert(fio.copyfile(paths.suites .. '/hosts/client.lua', dir .. '/client.lua'))
    local master, replica = cluster.a1, cluster.a2
    cluster:switch(master)

    local argv = { host, 'client.lua', ending, cluster.a.id }
    for _, node in ipairs({ master, replica }) do
        table.insert(argv, node.id)
        table.insert(argv, node.config.uri)
    end
    local output, said = run(argv, dir, env), {}
    for name, value in output:gmatch('([%a ]+) = ([^\n]*)') do
        said[name] = value
    end
    t.contains(said['loaded from'], tree, output)
    t.contains(output:match('bad config = (.*)bucket = '), 'bucket_count', output)
    t.contains(said.failure, 'on purpose', output)
    t.eq(said['has storage'], tostring(host == paths.tarantool), output)
    t.eq(said.rebalancer, replica.id, output)
    t.eq(said.bucket, tostring(0x1cf96d7c % 30 + 1), output)
    t.eq(said.hashes, expected_hashes(), output)
    t.eq({ said.write, said.value, said.replica }, { 'true', ending, 'echo' }, output)
    t.eq({ said.before, said.after }, { master.name, replica.name }, output)
end

-- In the checkout, the `make` that LuaRocks runs finds everything built.

t.test('the rock for Lua 5.1 serves Tarantool and LuaJIT, which exit cleanly', function()
    local tree = install('5.1', 'make', ROCKSPEC, paths.root)
    works(tree, '5.1', paths.tarantool, 'exit')
    works(tree, '5.1', 'luajit', 'exit')
    works(tree, '5.1', 'luajit', 'return')
    t.contains(run({ tree .. '/bin/vshard', '--help' }, tree), 'doctor')
end)

t.test('the rock for Lua 5.4 serves it, and it exits cleanly', function()
    local tree = install('5.4', 'make', ROCKSPEC, paths.root)
    works(tree, '5.4', 'lua5.4', 'exit')
    works(tree, '5.4', 'lua5.4', 'return')
end)

t.test('make rock leaves a binary rock that installs anywhere', function()
    local dir = new_directory()
    run({ 'make', 'rock', 'ROCK_DIR=' .. dir }, paths.root)
    local rocks = fio.glob(dir .. '/vshard-scm-1.*.rock')
    t.eq(#rocks, 1, rocks)
    works(install('5.1', 'install', rocks[1], dir), '5.1', paths.tarantool, 'exit')
end)

t.test('the rockspec builds from a git+file:// URL', function()
    if os.getenv('BUILD_FROM_GIT') == nil then
        t.skip('it compiles the last commit anew, which takes minutes; set BUILD_FROM_GIT=1')
    end
    local dir = new_directory()
    local source = assert(io.open(paths.root .. '/' .. ROCKSPEC))
    local text = source:read('*a'):gsub("'git%+file://[^']*'", function()
        return ('%q'):format('git+file://' .. paths.root)
    end)
    source:close()
    local copy = assert(io.open(dir .. '/vshard-scm-1.rockspec', 'w'))
    copy:write(text)
    copy:close()
    works(install('5.1', 'build', 'vshard-scm-1.rockspec', dir), '5.1', 'luajit', 'return')
end)
