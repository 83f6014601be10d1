-- A cluster whose replicasets elect their leaders, with Tarantool's default timeouts. `_bucket`
-- and `kv` are synchronous.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local t = require('harness.test')

local elected = {}

function elected.needs()
    if _TARANTOOL:find('^2%.%d%.') or _TARANTOOL:find('^2%.10%.') then
        t.skip("before 2.11, Tarantool may apply a deposed leader's changes")
    end
end

-- The running instance that takes writes, once there is one.
function elected.leader(replicaset)
    return t.wait('a leader in ' .. replicaset.name, function()
        for _, node in ipairs(replicaset) do
            if node:is_running() and node:call('vshard.storage._call', 'info').is_master then
                return node
            end
        end
    end)
end

function elected.term(node)
    return node:exec(function()
        return box.info.election.term
    end)
end

-- Waits until every instance follows the leader, and has heard from the others in its term.
function elected.settle(replicaset)
    for _, node in ipairs(replicaset) do
        t.wait(node.name .. ' to follow the others', function()
            return node:exec(function()
                for id, entry in pairs(box.info.replication) do
                    assert(id == box.info.id or entry.upstream.status == 'follow')
                    assert(id == box.info.id or entry.downstream.status == 'follow')
                end
                for _, other in pairs(require('vshard.storage.state').replicaset.instances) do
                    assert(other.view.life == 'running')
                    assert(other.view.last_word.term == box.info.election.term)
                end
                return box.info.election.leader ~= 0
            end)
        end)
    end
end

-- Takes the options of `Cluster.start`.
function elected.start(options)
    elected.needs()
    options = options or {}
    options.replicasets, options.config = options.replicasets or { 3 }, options.config or {}
    options.config.replication_timeout = options.config.replication_timeout or 1
    local cluster = Cluster.start(options)
    cluster.config.election_mode = 'candidate'
    Cluster.each(cluster.replicasets, function(replicaset)
        for i = #replicaset, 1, -1 do
            replicaset[i]:call('box.cfg', { election_mode = i == 1 and 'manual' or 'voter' })
        end
        t.wait('the first leader', function()
            return replicaset[1]:exec(function()
                box.ctl.promote()
                box.space._bucket:alter({ is_sync = true })
                box.space.kv:alter({ is_sync = true })
                return true
            end)
        end)
        cluster:sync(replicaset)
        for _, node in ipairs(replicaset) do
            node:call('box.cfg', { election_mode = 'candidate', read_only = false })
        end
        elected.settle(replicaset)
        probe.wait_master(cluster.router, elected.leader(replicaset))
    end)
    return cluster
end

function elected.restart(cluster, node)
    cluster:start_storage(node, true)
    elected.settle(node.replicaset)
end

return elected
