-- Calls from this storage to others. A failure is raised. What runs at the other end is learnt
-- for each connection, so that a restart on other code is never missed.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local errors = require('vshard.error')
local host = require('vshard.host')

local RETRY_PAUSE = 0.02
-- A wait may be long while buckets are locked, so its connection is probed this often.
local PROBE_PAUSE = 1

---@alias vshard.PeerKind 'ours'|'upstream'|'old'

local peers = {}

---The first result of a call from `start`.
---@param future vshard.Future
---@param deadline number
---@return any
function peers.finish(future, deadline)
    local link = future.link
    while host.clock() + PROBE_PAUSE < deadline and not future:await(PROBE_PAUSE, math.huge) do
        deadline = link.is_silent and 0 or deadline
    end
    local result, err = call.finish(future, deadline)
    if not err then
        return result
    elseif future.outcome == 'timed_out' then
        local conduct = link.is_silent and 'stopped answering' or 'did not answer'
        errors.because(err, ('instance %s %s'):format(link.instance.label, conduct))
    end
    error(err, 0)
end

---@param link vshard.Link
---@param ... any A command of `vshard.storage._call`, and its arguments.
---@return vshard.Future
function peers.start(link, ...)
    return call.start(link, call.SERVICE, { ... })
end

---@param link vshard.Link
---@param deadline number
---@param ... any As for `start`.
---@return any
function peers.ask(link, deadline, ...)
    return peers.finish(peers.start(link, ...), deadline)
end

---@param link vshard.Link
---@param deadline number
---@return vshard.PeerKind
local function identify(link, deadline)
    if peers.ask(link, deadline, 'info', { extended = true }).extended then
        return 'ours'
    end
    -- Upstream has had this command for as long as it has had the `readonly` status.
    local probe = peers.start(link, 'bucket_test_send', {}, { timeout = 0 })
    local ok, err = pcall(peers.finish, probe, deadline)
    if not ok and (probe.outcome ~= 'raised' or errors.name_of(err)) then
        error(err, 0)
    end
    return ok and 'upstream' or 'old'
end

---An open link, with its `kind` set, to an instance that can take part in a transfer.
---@param replicaset vshard.Replicaset
---@param instance? vshard.Instance By default, the master.
---@param deadline number
---@return vshard.Link
function peers.link(replicaset, instance, deadline)
    local link, err = choice.link_to(replicaset, instance, deadline)
    if not link then
        error(err, 0)
    end
    link.kind = link.kind or identify(link, deadline)
    if link.kind == 'old' then
        error(errors.new('PEER_TOO_OLD', link.instance.label), 0)
    end
    return link
end

---Runs `job` on a link to the master, and again if the instance turns out not to be master.
---@param replicaset vshard.Replicaset
---@param deadline number
---@param job fun(link: vshard.Link): any
---@return any
function peers.with_master(replicaset, deadline, job)
    while true do
        local ok, result = pcall(job, peers.link(replicaset, nil, deadline))
        if ok then
            return result
        end
        local is_stale = errors.name_of(result) == 'NON_MASTER' and replicaset.is_auto
        if not is_stale or host.clock() + 2 * RETRY_PAUSE > deadline then
            error(result, 0)
        end
        replicaset:recheck()
        replicaset:wait(deadline, RETRY_PAUSE)
    end
end

---Waits until an upstream master's replicas have all that it has written.
---@param link vshard.Link
---@param timeout number
---@return boolean
function peers.sync(link, timeout)
    local future = call.start(link, 'vshard.storage.sync', { timeout })
    local ok, err = pcall(peers.finish, future, host.clock() + timeout + 1)
    if not ok and future.outcome ~= 'values' then
        error(err, 0)
    end
    return ok
end

return peers
