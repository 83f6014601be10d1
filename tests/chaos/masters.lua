-- The ways in which an operator changes a master. Each has these functions, all but the first of
-- which are given the arena:
--   adjust    edits the config with which an instance starts
--   begin     takes over a cluster that has just been bootstrapped
--   promote   makes an instance master, and leaves the former one as it is
--   demote    makes an instance stop being master
--   settle    ends what a burst of faults has left half done
--   refresh   finds out about masters that have changed by themselves

local Cluster = require('harness.cluster')
local fiber = require('fiber')
local t = require('harness.test')

local function nothing() end

local masters = {}

masters.auto = { mode = 'auto', begin = nothing, settle = nothing, refresh = nothing }

function masters.auto.adjust(config, is_writable)
    config.read_only = not is_writable
end

function masters.auto.promote(arena, node)
    arena.cluster:set_writable(node, true)
end

function masters.auto.demote(arena, node)
    arena.cluster:set_writable(node, false)
end

masters.fixed = { mode = 'fixed', adjust = nothing, begin = nothing, refresh = nothing }

-- The others hear of it in their own time, and not at all if they are down.
function masters.fixed.promote(arena, node)
    local former = node.replicaset.master
    for _, member in ipairs(node.replicaset) do
        member.config.master = member == node
    end
    arena:configure(node)
    for _, other in ipairs(arena.cluster.nodes) do
        if other ~= node and other ~= former and (other.is_up or not other.id) then
            fiber.create(pcall, arena.configure, arena, other)
        end
    end
end

function masters.fixed.demote(arena, node)
    node.config.master = false
    arena:configure(node)
end

function masters.fixed.settle(arena)
    Cluster.each(arena.cluster.nodes, function(node)
        arena:configure(node)
    end)
end

-- Every space is synchronous, so a write that was acknowledged outlives any one disk.
masters.elected = { mode = 'auto', is_synchronous = true, demote = masters.auto.demote }

function masters.elected.adjust(config, is_writable)
    config.read_only = not is_writable and not config.election_mode
end

function masters.elected.begin(arena)
    local config = arena.cluster.config
    config.election_mode, config.election_timeout = 'candidate', 0.4
    -- A leader that rolled back by a timeout could differ from its heir, whatever vshard does.
    config.replication_synchro_quorum, config.replication_synchro_timeout = 2, 3600
    arena.cluster:apply(arena.cluster.storages)
    masters.elected.settle(arena)
    for _, replicaset in ipairs(arena.cluster.replicasets) do
        t.wait('synchronous spaces', function()
            masters.elected.refresh(arena)
            return replicaset.master:exec(function()
                for _, name in ipairs({ '_bucket', 'kv', 'purse' }) do
                    box.space[name]:alter({ is_sync = true })
                end
                return true
            end)
        end)
    end
end

-- It only stands for election: one that is behind will lose.
function masters.elected.promote(_, node)
    node:exec(function()
        box.cfg({ read_only = false })
        require('fiber').create(pcall, box.ctl.promote)
    end)
end

function masters.elected.settle(arena)
    for _, node in ipairs(arena.cluster.storages) do
        arena.cluster:set_writable(node, true)
    end
    masters.elected.refresh(arena)
end

function masters.elected.refresh(arena)
    local function is_leader()
        return box.info.election.state == 'leader' and not box.info.ro
    end
    for _, replicaset in ipairs(arena.cluster.replicasets) do
        replicaset.master = t.wait('a leader of ' .. replicaset.name, function()
            for _, node in ipairs({ replicaset.master, unpack(replicaset) }) do
                if node:exec(is_leader) then
                    return node
                end
            end
        end)
    end
end

return masters
