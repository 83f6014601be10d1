-- Sessions, batches and `map_callro` in stock LuaJIT and Lua 5.4.

local paths = require('harness.paths')
local probe = require('harness.probe')
local process = require('harness.process')
local shared = require('harness.shared')
local stage = require('reads.stage')
local t = require('harness.test')
local transfers = require('harness.transfers')

local cluster = shared(function()
    local cluster = stage.start()
    t.eq(probe.writer(cluster.router, 1), 'a1')
    transfers.cut_off(cluster.a2)
    return cluster
end)

local function config_as_lua()
    local replicasets = {}
    for i, replicaset in ipairs(cluster().replicasets) do
        local instances = {}
        for j, node in ipairs(replicaset) do
            instances[j] = ('[%q] = { uri = %q }'):format(node.id, node.config.uri)
        end
        replicasets[i] = ('[%q] = { master = "auto", replicas = { %s } }'):format(
            replicaset.id,
            table.concat(instances, ', ')
        )
    end
    local config = '{ bucket_count = 30, failover_replica_lag_limit = 1 / 0, sharding = { %s } }'
    return config:format(table.concat(replicasets, ', '))
end

for program, version in pairs({ luajit = '5.1', ['lua5.4'] = '5.4' }) do
    t.test(program .. ' has sessions, batches and map_callro', function()
        local token = cluster().router:exec(function(value)
            local session = vshard.router.session()
            assert(session:callrw(1, 'app.put', { 1, 1, value }, { timeout = 30 }))
            return session:token()
        end, program)
        local output, code = process.run(
            { program, paths.suites .. '/reads/plain_client.lua', config_as_lua(), token },
            { env = paths.environment('ours', version) }
        )
        t.eq(code, 0, output)
        for _, line in ipairs({
            'handed over\t' .. program,
            'own\tLua ' .. version,
            'damaged\tINVALID_TOKEN',
            'batch\ttwo\tboom\ta function cannot be encoded\tnil\tnil\t30',
            'map\ta2 b2',
        }) do
            t.contains(output, line .. '\n')
        end
        local found = cluster().router:exec(function(given)
            return vshard.router.session(given):callre(1, 'app.read', { 1 }, { timeout = 30 })
        end, output:match('token\t(%S+)'))
        t.eq(found, { 'Lua ' .. version, 'a1' })
    end)
end
