-- The faults. Each strikes one replicaset and ends by mending what it broke, as an operator would.
-- It is given the arena and a `blow`: the replicaset, its `master`, one `replica`, either of them
-- as `victim`, a `duration`, and a `random` of its own.

local fiber = require('fiber')

local faults = {}

function faults.kill(arena, blow)
    arena:kill(blow.victim)
    fiber.sleep(blow.duration)
    arena:start(blow.victim, blow.victim == blow.master)
end

-- It is told to stop. Half of the time it is killed at some step of that.
function faults.stop(arena, blow)
    if blow.random(2) == 1 then
        blow.victim:signal('SIGTERM')
        fiber.sleep(blow.random(100) / 1000)
        arena:kill(blow.victim)
    else
        arena:kill(blow.victim, 'SIGTERM')
    end
    fiber.sleep(blow.duration)
    arena:start(blow.victim, blow.victim == blow.master)
end

-- The former master comes back on its files, read-only, and hands over the tail of its log.
function faults.failover(arena, blow)
    arena:kill(blow.master)
    arena:promote(blow.replica)
    fiber.sleep(blow.duration)
    arena:start(blow.master, false)
end

function faults.failover_to_laggard(arena, blow)
    blow.master.log_gate:set_stalled(true)
    fiber.sleep(blow.duration)
    arena:kill(blow.master)
    blow.master.log_gate:reset()
    blow.master.log_gate:set_stalled(false)
    arena:promote(blow.replica)
    fiber.sleep(blow.duration)
    arena:start(blow.master, false)
end

-- The one fault that may lose acknowledged writes: those that its replicas had not received.
function faults.lost_disk(arena, blow)
    blow.master.log_gate:set_stalled(blow.random(2) == 1)
    fiber.sleep(blow.duration)
    arena:kill(blow.master)
    blow.master.log_gate:reset()
    blow.master.log_gate:set_stalled(false)
    arena:destroy_disk(blow.master)
    arena:promote(blow.replica)
    fiber.sleep(blow.duration)
    -- Under writes, a join to Tarantool 2.6 can leave a row out, and one to 2.11 or 3.3 can hang
    -- on a synchronous transaction. With elections, either survivor may be the leader.
    for _, node in ipairs(blow.replicaset) do
        if node == blow.replica or arena.masters.is_synchronous and node ~= blow.master then
            arena:demote(node)
        end
    end
    arena.cluster:sync(blow.replicaset)
    arena:start(blow.master, false)
    arena:promote(blow.replica)
end

-- The master dies just before or after it commits a change of `_bucket`.
function faults.kill_in_a_step(arena, blow)
    arena:trap(blow.master, blow.random(6), blow.random(2) == 1)
    local sequels = { faults.kill, faults.failover, faults.lost_disk }
    blow.victim = blow.master
    sequels[blow.random(#sequels)](arena, blow)
end

function faults.freeze(_, blow)
    blow.victim:freeze()
    fiber.sleep(blow.duration * 2)
    blow.victim:thaw()
end

function faults.freeze_router(arena, blow)
    blow.victim = arena.cluster.routers[blow.random(#arena.cluster.routers)]
    faults.freeze(arena, blow)
end

-- The former master wakes up as a master, and is one for a while beside its heir.
function faults.frozen_failover(arena, blow)
    blow.master:freeze()
    arena:promote(blow.replica)
    fiber.sleep(blow.duration)
    blow.master:thaw()
    fiber.sleep(blow.duration / 2)
    arena:demote(blow.master)
end

function faults.switchover(arena, blow)
    arena:demote(blow.master)
    arena.cluster:sync(blow.replicaset)
    arena:promote(blow.replica)
end

-- Nobody waits for the heir to catch up.
function faults.hasty_switchover(arena, blow)
    blow.master.log_gate:set_stalled(true)
    fiber.sleep(blow.duration / 2)
    arena:demote(blow.master)
    arena:promote(blow.replica)
    fiber.sleep(blow.duration / 2)
    blow.master.log_gate:set_stalled(false)
end

local function some_gate(blow)
    return blow.random(3) == 1 and blow.master.log_gate or blow.victim.call_gate
end

function faults.reset(_, blow)
    some_gate(blow):reset()
end

function faults.stall(_, blow)
    local gate = some_gate(blow)
    gate:set_stalled(true)
    fiber.sleep(blow.duration * 2)
    gate:set_stalled(false)
end

-- Only some connections, so that a monitor's may be well while the one for calls is dead.
function faults.half_open(_, blow)
    local tell_server = some_gate(blow):forget(function()
        return blow.random(2) == 1
    end)
    fiber.sleep(blow.duration)
    tell_server()
end

return faults
