-- A leader is killed. The survivors elect another at once, and writes with `retry` do not fail.

local paths = require('harness.paths')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local Cluster = require('harness.cluster')
local Gate = require('chaos.gate')
local crud_stage = require('compat.crud_stage')
local elected = require('harness.elected')
local t = require('harness.test')

local CRASHES = tonumber(os.getenv('CRASHES')) or 4
local ASKS = 'asking for an election'

-- Keeps the rebalancer moving buckets to and fro.
local function keep_moving(cluster)
    for _, replicaset in ipairs(cluster.replicasets) do
        local count = elected.leader(replicaset):call('vshard.storage.info').bucket.active
        if count == 0 or cluster.a.config.weight == nil then
            cluster.a.config.weight, cluster.b.config.weight = 0, 0
            replicaset.config.weight = 1
            return cluster:apply()
        end
    end
end

local function moves_so_far(cluster)
    local moves = 0
    for _, replicaset in ipairs(cluster.replicasets) do
        for _, bucket in pairs(elected.leader(replicaset):call('vshard.storage.buckets_info')) do
            moves = moves + (bucket.status == 'active' and bucket.generation or 0)
        end
    end
    return moves
end

local function kill_leaders(engine, how)
    local config = { rebalancer_max_sending = 1, rebalancer_max_bytes_per_second = 50000 }
    config.crud_retry = how.kind == 'crud' and t.needs('CRUD_LUA_PATH') and true
    local cluster = elected.start({ replicasets = { 3, 3 }, engine = engine, config = config })
    if how.kind == 'crud' then
        Cluster.each(cluster.storages, function(node)
            t.wait('crud', function()
                return pcall(crud_stage.serve, node)
            end)
        end)
        crud_stage.route(cluster.router)
    end
    how.opts = { retry = true, timeout = 10 }
    cluster.router:call('counters.start', how)
    local pauses = {}
    for round = 1, CRASHES do
        keep_moving(cluster)
        cluster.router:call('counters.await_writes')
        local victim = elected.leader(cluster.replicasets[round % 2 + 1])
        local has_counters = victim:call('vshard.storage.info').bucket.active > 10
        victim = has_counters and victim or elected.leader(cluster.replicasets[2 - round % 2])
        victim:kill()
        local pause, failure = cluster.router:call('counters.await_writes')
        t.eq(failure, nil)
        pauses[round] = pause
        elected.leader(victim.replicaset)
        cluster:start_storage(victim, true)
        if how.kind == 'crud' then
            crud_stage.serve(victim)
        end
        elected.settle(victim.replicaset)
    end
    local report = cluster.router:call('counters.stop')
    t.eq(report.failures, {})
    t.eq(report.stored, report.counts)
    local asked, moves = 0, moves_so_far(cluster)
    for _, node in ipairs(cluster.storages) do
        asked = asked + select(2, node:log():gsub(ASKS, ''))
    end
    t.ok(asked > 0 and moves > 0, { asked, moves })
    table.sort(pauses)
    local text =
        '        %d kills, %d moves, %d results lost; the pause: median %.3f s, longest %.3f s'
    print(
        text:format(
            CRASHES,
            moves,
            report.forgiven or 0,
            pauses[math.ceil(CRASHES / 2)],
            pauses[CRASHES]
        )
    )
end

for _, engine in ipairs({ 'memtx', 'vinyl' }) do
    t.test(('on %s, killing leaders while buckets move fails no write'):format(engine), function()
        kill_leaders(engine, { func = 'counters.add_transactionally' })
    end)
end

t.test("through crud, it fails none either with the router's crud_retry", function()
    kill_leaders('memtx', { kind = 'crud' })
end)

t.test('a function with its own transaction takes effect once, and may lose its result', function()
    kill_leaders('memtx', { func = 'counters.add_atomically', forgives = 'RESULT_UNKNOWN' })
end)

t.test('a follower that alone is refused by the leader changes no term', function()
    local cluster = elected.start()
    local term, address = elected.term(cluster.a2), Cluster.free_address()
    local gate = Gate.open(address, cluster.a1.address)
    cluster.a1.config.uri = Cluster.uri(address)
    cluster:apply({ cluster.a2 })
    elected.settle(cluster.a)
    gate:close()
    -- By then Tarantool itself has given the leader up there.
    t.wait('the silence to last', function()
        return cluster.a2:exec(function()
            local leader = require('vshard.storage.state').replicaset.instances
            for _, instance in pairs(leader) do
                if instance.view.trouble and instance.view.trouble.is_refused then
                    return box.info.election.leader_idle > 5
                end
            end
        end)
    end)
    for _, node in ipairs(cluster.a) do
        t.eq(elected.term(node), term)
        t.lacks(node:log(), ASKS)
    end
end)

local SHY = {
    ['a leader that is only silent'] = function(cluster)
        cluster.config.failover_ping_timeout = 0.2
        cluster:apply()
        cluster.a1:freeze()
    end,
    ['quick_election = false'] = function(cluster)
        cluster.config.quick_election = false
        cluster:apply()
        cluster.a1:kill()
    end,
    ['failover: supervised'] = function(cluster)
        cluster.a.config.failover_mode = 'supervised'
        cluster:apply()
        cluster.a1:kill()
    end,
}

for name, strike in pairs(SHY) do
    t.test(('with %s, the election is left to Tarantool'):format(name), function()
        local cluster = elected.start({ config = { replication_timeout = 0.25 } })
        strike(cluster)
        elected.leader({ cluster.a2, cluster.a3, name = 'a' })
        t.lacks(cluster.a2:log() .. cluster.a3:log(), ASKS)
    end)
end

t.test('only a candidate asks, and it is elected although a voter is ahead of it', function()
    local cluster = elected.start()
    cluster.a2:call('box.cfg', { election_mode = 'manual' })
    cluster.a3:freeze()
    t.ok(cluster.router:call('vshard.router.callrw', 1, 'app.put', { 1, 1, 'x' }, { timeout = 30 }))
    cluster.a1:kill()
    cluster.a3:thaw()
    t.eq(elected.leader(cluster.a).name, 'a3')
    t.contains(cluster.a3:log(), ASKS)
    t.lacks(cluster.a2:log(), ASKS)
    t.eq(cluster.a3:call('app.get', 1), 'x')
end)
