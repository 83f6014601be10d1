-- Lua files and a native library that are of different releases.

local Cluster = require('harness.cluster')
local fio = require('fio')
local paths = require('harness.paths')
local probe = require('harness.probe')
local process = require('harness.process')
local t = require('harness.test')

local REFUSAL = 'but its native library is of'

-- A copy of the Lua files that says it is of a later release.
local function later_release()
    local dir = fio.tempdir()
    t.defer(function()
        fio.rmtree(dir)
    end)
    assert(fio.copytree(paths.release('ours') .. '/lua', dir))
    local file = assert(io.open(dir .. '/vshard/release.lua', 'w'))
    file:write("return '99.0.0'\n")
    file:close()
    return dir
end

t.test('files of another release than the library are refused at load, each time', function()
    local env = paths.environment('ours')
    env.LUA_PATH = ('D/?.lua;D/?/init.lua;;'):gsub('D', later_release())
    for _, name in ipairs({ 'vshard', 'vshard.router', 'vshard.storage', 'vshard.consts' }) do
        local script = ('pcall(require, %q) print(pcall(require, %q)) os.exit()'):format(name, name)
        local output = process.run({ paths.tarantool, '-e', script }, { env = env })
        t.contains(output, 'of release 99.0.0, ' .. REFUSAL)
    end
end)

-- Reloads from `dir`, as if its files had replaced the installed ones. Returns the error.
local function reload(node, dir, pattern, name)
    return node:exec(function(root, forgotten, wanted)
        package.path = ('%s/?.lua;%s/?/init.lua;;'):format(root, root)
        for module in pairs(package.loaded) do
            if module:find(forgotten) then
                package.loaded[module] = nil
            end
        end
        local ok, err = pcall(require, wanted)
        return not ok and tostring(err) or 'it was accepted'
    end, dir, pattern, name)
end

local function refuses_and_goes_on(kind, dir, extents)
    local cluster = Cluster.start({ kind = kind, replicasets = { 2 } })
    for role, node in pairs({ router = cluster.router, storage = cluster.a2 }) do
        local name = 'vshard.' .. role
        for _, extent in ipairs(extents) do
            local is_whole = extent == 'whole'
            local pattern = is_whole and '^vshard' or '^' .. name .. '$'
            t.contains(reload(node, dir, pattern, is_whole and 'vshard' or name), REFUSAL)
        end
        t.eq(node:call(name .. '.module_version'), 0)
        t.ok(node:exec(function(part)
            return rawequal(require('vshard.' .. part), vshard[part])
        end, role))
        t.contains(node:call('vshard.metrics.prometheus'), ('vshard_%s_buckets'):format(role))
    end
    cluster:apply()
    cluster:switch(cluster.a2)
    t.eq(probe.writer(cluster.router, 1), 'a2')
end

t.test('a reload of a later release is refused, and the running code goes on', function()
    refuses_and_goes_on('ours', later_release(), { 'role', 'whole' })
end)

t.test('the previous release refuses to reload this one, and goes on', function()
    refuses_and_goes_on('previous', paths.release('ours') .. '/lua', { 'role' })
end)

t.test('this release refuses to reload the previous one, and goes on', function()
    Cluster.needs_previous()
    refuses_and_goes_on('ours', paths.previous .. '/lua', { 'role' })
end)
