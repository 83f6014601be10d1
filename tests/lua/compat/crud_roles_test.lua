-- Tarantool 3 with crud's roles, as docs/migration.md sets it up.

local Cluster = require('harness.cluster')
local Declared = require('harness.declared')
local secrets = require('harness.secrets')
local t = require('harness.test')

local ROWS = 60

local function start()
    local cluster = Declared.new()
    local groups = cluster.config.groups
    cluster.config.roles_cfg = { ['roles.vshard'] = { rebalancer_max_sending = 15 } }
    groups.storages.roles = { 'roles.vshard' }
    groups.routers.roles = { 'roles.vshard' }
    return cluster, groups
end

t.test("current_cfg has Tarantool's own sharding table, and the role's options", function()
    local cluster = start()
    cluster:start({ 'east1', 'east2', 'west1', 'front1' })
    local derived = cluster:eval('front1', 'return require("config")._configdata:sharding()')
    for name, owner in pairs({ front1 = 'router.static', east2 = 'storage.internal' }) do
        local cfg = cluster:eval(name, ('return vshard.%s.current_cfg'):format(owner))
        t.eq({ cfg.sharding, cfg.rebalancer_max_sending }, { derived.sharding, 15 })
    end
    local runs_rebalancer = 'return vshard.storage.internal.rebalancer_service ~= nil'
    t.wait('the rebalancer', function()
        return cluster:eval('east1', runs_rebalancer)
    end)
    t.eq(cluster:eval('east2', runs_rebalancer), false)
end)

t.test("crud's roles keep every row through a change of leader and a drain", function()
    Declared.needs(3, 1)
    t.needs('CRUD_LUA_PATH')
    local cluster, groups = start()
    table.insert(groups.storages.roles, 'roles.crud-storage')
    table.insert(groups.routers.roles, 'roles.crud-router')
    cluster:start({ 'east1', 'east2', 'west1', 'front1' })
    for _, name in ipairs({ 'east1', 'west1' }) do
        cluster:eval(name, 'require("harness.app").create_space("kv")')
    end
    cluster:bootstrap()

    local function crud(name, ...)
        local args = { 'kv', ... }
        return t.wait('crud.' .. name, function()
            return cluster:eval('front1', ('return crud.%s(unpack(...))'):format(name), args)
        end)
    end
    local written = {}
    local function write_more()
        for id = #written + 1, #written + ROWS do
            written[id] = crud('replace', { id, box.NULL, 'kept' }).rows[1]
        end
    end
    write_more()
    cluster.east.leader = 'east2'
    cluster:reload()
    write_more()
    cluster.west.sharding = { weight = 0 }
    cluster:reload()
    write_more()
    t.wait('the drain', function()
        return cluster:eval('west1', 'return box.space._bucket:len() + box.space.kv:len()') == 0
    end, 60)
    local rows = crud('select', box.NULL, { mode = 'write', fullscan = true }).rows
    t.eq(t.show(rows), t.show(written))

    local calls = 0
    local text =
        cluster:eval('front1', 'return require("metrics.plugins.prometheus").collect_http()')
    for count in text.body:gmatch('\nvshard_router_calls_total%b{} (%d+)') do
        calls = calls + count
    end
    t.ok(calls >= #written, calls)
    secrets.check_hidden(text.body, Cluster.PASSWORD)
end)
