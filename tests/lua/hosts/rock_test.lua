-- The installed rock, used from outside the checkout in Tarantool, LuaJIT and Lua 5.4.

local Cluster = require('harness.cluster')
local fio = require('fio')
local paths = require('harness.paths')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')

local ROCKSPEC = 'rockspec/vshard-scm-1.rockspec'
local VERSIONED = 'rockspec/vshard-0.1.42-1.rockspec'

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

local function read(path)
    local file = assert(io.open(path, 'rb'))
    local text = file:read('*a')
    file:close()
    return text
end

local function write(path, text)
    local file = assert(io.open(path, 'wb'))
    file:write(text)
    file:close()
end

local function needs_program(name)
    if select(2, process.run({ '/bin/sh', '-c', 'command -v "$0"', name })) ~= 0 then
        t.skip(name .. ' is not on PATH')
    end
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

-- The files that a clone has. Unless BUILD_FROM_GIT is set, it is spared the compiling.
local function fresh_clone()
    local dir = new_directory()
    if os.getenv('BUILD_FROM_GIT') then
        run({ 'git', 'clone', '--quiet', paths.root, dir }, paths.root)
    else
        run({ 'make', 'rock-files' }, paths.root)
        local script = 'git ls-files -z | xargs -0 cp --parents -t "$0" && '
            .. 'cp -R --parents -t "$0" build/optimisation build/5.1 build/bin'
        run({ '/bin/sh', '-ec', script, dir }, paths.root)
    end
    return dir
end

local function runs_the_example(dir)
    local example = read(paths.root .. '/README.md'):match('`example%.lua`.-```lua\n(.-)```')
    example = example:gsub('127%.0%.0%.1:3301', Cluster.free_address())
    example = example:gsub('local cfg = {', '%0 feedback_enabled = false,')
    write(dir .. '/example.lua', example)
    -- The second run finds the files of the first.
    for _ = 1, 2 do
        t.contains(run({ paths.tarantool, 'example.lua' }, dir), 'Ada is in bucket ')
    end
end

for _, tool in ipairs({ 'tarantoolctl', 'tt' }) do
    t.test(("the README's line for %s works in a clone, and its example"):format(tool), function()
        local first_block = read(paths.root .. '/README.md'):match('```sh(\n.-)```')
        local line = t.ok(first_block:match('\n(' .. tool .. ' rocks [^\n]*)'), first_block)
        needs_program(tool)
        local clone = fresh_clone()
        run({ '/bin/sh', '-c', line }, clone)
        runs_the_example(clone)
        local script = "require('roles.vshard') print(package.search('vshard')) os.exit()"
        t.contains(run({ paths.tarantool, '-e', script }, clone), clone .. '/.rocks/')
    end)

    t.test(('%s keeps the rock for an application that pins 0.1.42'):format(tool), function()
        needs_program(tool)
        local app = new_directory()
        run({ tool, 'rocks', 'make', '--tree', app .. '/.rocks', VERSIONED }, paths.root)
        write(
            app .. '/app-scm-1.rockspec',
            "package = 'app' version = 'scm-1' source = { url = '/dev/null' } "
                .. "dependencies = { 'vshard == 0.1.42', 'vshard >= 0.1.41-1' } "
                .. "build = { type = 'none' }"
        )
        -- The only server is an empty directory, so a pin that is not met is an error.
        run({ tool, 'rocks', 'make', '--only-server=' .. new_directory() }, app)
        local script = "print('ours:', require('vshard').consts.VSHARD_RS_VERSION ~= nil) os.exit()"
        t.contains(run({ paths.tarantool, '-e', script }, app), 'ours:\ttrue')
    end)
end

t.test('the two rockspecs differ in their version alone, which is the one reported', function()
    local function parts(rockspec)
        return read(paths.root .. '/' .. rockspec):match("^(.-)\nversion = '(.-)'[^\n]*(.*)")
    end
    local head, _, tail = parts(ROCKSPEC)
    t.eq({ parts(VERSIONED) }, { head, require('vshard.consts').VERSION .. '-1', tail })
end)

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

local binary_rock = shared(function()
    local dir = new_directory()
    run({ 'make', 'rock', 'ROCK_DIR=' .. dir }, paths.root)
    local rocks = fio.glob(dir .. '/vshard-0.1.42-1.*.rock')
    t.eq(#rocks, 1, rocks)
    return rocks[1], install('5.1', 'install', rocks[1], dir)
end)

t.test('make rock leaves a binary rock that installs anywhere', function()
    works(select(2, binary_rock()), '5.1', paths.tarantool, 'exit')
end)

t.test("Tarantool's own tool installs the binary rock where Tarantool finds it", function()
    needs_program('tarantoolctl')
    local app = new_directory()
    run({ 'tarantoolctl', 'rocks', 'install', (binary_rock()) }, app)
    runs_the_example(app)
end)

t.test('the binary rock is stripped, has the release command, and names its glibc', function()
    local _, tree = binary_rock()
    local shown = run({ 'luarocks', '--lua-version=5.1', '--tree', tree, 'show', 'vshard' }, tree)
    local named, newest = tonumber(shown:match('needs%s+glibc%s+2%.(%d+)')), 0
    for _, file in ipairs({ '/lib/lua/5.1/vshard/native.so', '/bin/vshard' }) do
        local listing = run({ 'readelf', '--sections', '--version-info', tree .. file }, tree)
        t.contains(listing, '.text')
        t.lacks(listing, '.symtab')
        t.lacks(listing, '.debug_info')
        for minor in listing:gmatch('GLIBC_2%.(%d+)') do
            newest = math.max(newest, tonumber(minor))
        end
    end
    t.eq(named, newest, shown)
    local function build_id(file)
        return t.ok(run({ 'readelf', '--notes', file }, tree):match('Build ID: (%x+)'), file)
    end
    t.eq(build_id(tree .. '/bin/vshard'), build_id(paths.root .. '/build/bin/vshard'))
end)

t.test('the rockspec builds from a git+file:// URL', function()
    if os.getenv('BUILD_FROM_GIT') == nil then
        t.skip('it compiles the last commit anew, which takes minutes; set BUILD_FROM_GIT=1')
    end
    local dir = new_directory()
    local text = read(paths.root .. '/' .. ROCKSPEC):gsub("'git%+file://[^']*'", function()
        return ('%q'):format('git+file://' .. paths.root)
    end)
    write(dir .. '/vshard-scm-1.rockspec', text)
    works(install('5.1', 'build', 'vshard-scm-1.rockspec', dir), '5.1', 'luajit', 'return')
end)
