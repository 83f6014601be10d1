-- The other instances of this replicaset: waits until they have what this one has written, and
-- gives the answers that such waits need. Ours are asked; upstream's are read off replication.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local parallel = require('vshard.parallel')
local peers = require('vshard.storage.peers')
local refs = require('vshard.storage.call.refs')
local state = require('vshard.storage.state')
local vclock = require('vshard.storage.vclock')

-- A replica that applies nothing for this long is given up on. One that is behind is waited for.
local STALL_TIME = 3
-- One request waits at most this long at the other end.
local ROUND_TIME = 0.5
-- One that is out of reach may only be starting up, or have been tried a moment too early.
local CONNECT_TIME = 1
-- Replication that has lost its connection is tried again every second.
local RESUME_TIME, RESUME_PAUSE = 1.5, 0.02
-- Tarantool announces no progress of replication, so it is polled.
local POLL_PAUSE = 0.001
-- Bulk writes wait for the replicas after so many chunks, for this long at most.
local PACE_CHUNKS, PACE_TIME = 16, 1

local replicas = {}

---@param instance vshard.Instance
---@param text string
local function blame(instance, text)
    error(errors.because(errors.new('UNREACHABLE_REPLICA', instance.label), text), 0)
end

---An instance's entry in `box.info.replication`. One that has never joined has none.
---@param instance vshard.Instance
---@return table?
function replicas.entry(instance)
    local name = state.config:names_are_keys() and instance.id
    for _, entry in pairs(box.info.replication) do
        if entry.uuid == instance.options.uuid or name and entry.name == name then
            return entry
        end
    end
end

---@param stream? table An `upstream` or a `downstream`.
---@return boolean
local function is_flowing(stream)
    return stream ~= nil and (stream.status == 'follow' or stream.status == 'sync')
end

---What an instance has confirmed of this one's changes, or nil if it does not receive them.
---One that is no member, an anonymous replica say, cannot become master as it is, and is excused.
---@param instance vshard.Instance
---@param wanted table<integer, integer>
---@return table<integer, integer>?
local function confirmed(instance, wanted)
    local entries = { replicas.entry(instance) }
    -- With no UUID in the config and no names in replication, it may be any unnamed member.
    if not entries[1] and not instance.options.uuid then
        for id, entry in pairs(box.info.replication) do
            if id ~= box.info.id and entry.name == nil then
                table.insert(entries, entry)
            end
        end
    end
    for _, entry in ipairs(entries) do
        if not is_flowing(entry.downstream) then
            return nil
        elseif not vclock.covers(entry.downstream.vclock, wanted) then
            return entry.downstream.vclock or {}
        end
    end
    return wanted
end

---@return table<string, vshard.Instance>
function replicas.others()
    local others = {}
    for id, instance in pairs(state.replicaset.instances) do
        others[id] = instance ~= state.instance and not instance:is_anonymous() and instance or nil
    end
    return others
end

---The ids of the replicas that do not receive this instance's changes, and how many do.
---@return string[], integer
function replicas.stalled()
    local ids, following = {}, 0
    for id, instance in pairs(replicas.others()) do
        local entry = replicas.entry(instance)
        if entry and is_flowing(entry.downstream) then
            following = following + 1
        elseif entry or instance:is_down() then
            table.insert(ids, id)
        end
    end
    table.sort(ids)
    return ids, following
end

---Runs `job` on a link to each replica at once. Returns the results, or raises an error.
---@param deadline number
---@param job fun(link: vshard.Link): any
---@return table<string, any>
function replicas.each(deadline, job)
    local results, failures = parallel(replicas.others(), function(instance)
        local connect_by = math.min(deadline, host.clock() + CONNECT_TIME)
        return job(peers.link(state.replicaset, instance, connect_by))
    end)
    if next(failures) then
        error(select(2, next(failures)), 0)
    end
    return results
end

---Waits until this instance has reached a position.
---@param position table<integer, integer>
---@param deadline number
---@return boolean
function replicas.await_own(position, deadline)
    while not vclock.covers(box.info.vclock, position) do
        if host.clock() >= deadline then
            return false
        end
        buckets.changed:wait(POLL_PAUSE)
    end
    return true
end

---Whether this instance is taking a master's changes, directly or through another replica.
---@param master_id integer
---@return boolean
local function is_following(master_id)
    local entries = box.info.replication
    if entries[master_id] and entries[master_id].upstream then
        return is_flowing(entries[master_id].upstream)
    end
    for _, entry in pairs(entries) do
        if is_flowing(entry.upstream) then
            return true
        end
    end
    return false
end

---A replica's side of the wait: answers with its own position.
---@param position table<integer, integer>
---@param master_id integer The asker's `box.info.id`.
---@param timeout number
---@return { vclock: table?, is_master: boolean }
function replicas.answer_wait(position, master_id, timeout)
    if not is_following(master_id) then
        return { is_master = state.is_master }
    end
    replicas.await_own(position, host.clock() + math.min(timeout, ROUND_TIME))
    return { vclock = box.info.vclock, is_master = state.is_master }
end

---A replica's position, after a short wait for `wanted`. Nil if it is not replicating.
---@param link vshard.Link
---@param wanted table<integer, integer>
---@param deadline number
---@return table?
local function position_of(link, wanted, deadline)
    if link.kind == 'ours' then
        local answer_by = math.min(deadline, host.clock() + STALL_TIME)
        local timeout = (answer_by - host.clock()) / 2
        local answer = peers.ask(link, answer_by, 'replica_wait', wanted, box.info.id, timeout)
        if answer.is_master then
            blame(link.instance, 'it says that it is master too')
        end
        return host.lower(answer.vclock)
    end
    host.sleep(POLL_PAUSE)
    return confirmed(link.instance, wanted)
end

---@param link vshard.Link
---@param wanted table<integer, integer>
---@param deadline number
local function await_replica(link, wanted, deadline)
    local progress, progressed_at = nil, host.clock()
    while true do
        local position = position_of(link, wanted, deadline)
        if not position then
            if host.clock() >= math.min(deadline, progressed_at + RESUME_TIME) then
                blame(link.instance, 'its replication from this instance has stopped')
            end
            host.sleep(RESUME_PAUSE)
        elseif vclock.covers(position, wanted) then
            return
        elseif vclock.sum(position) ~= progress then
            progress, progressed_at = vclock.sum(position), host.clock()
        end
        if host.clock() >= math.min(deadline, progressed_at + STALL_TIME) then
            blame(link.instance, 'it is behind, and has not caught up in time')
        end
    end
end

---Waits until every configured replica has all that this instance has now, or raises an error.
---@param deadline number
---@param then_do? fun(link: vshard.Link): any Runs for each replica once it has.
---@return table<string, any> results
function replicas.await(deadline, then_do)
    local wanted = box.info.vclock
    return replicas.each(deadline, function(link)
        await_replica(link, wanted, deadline)
        return then_do and then_do(link)
    end)
end

---A function to call for each chunk that is stored or deleted, which keeps the replicas close
---behind: their backlog takes their memory. It raises no error, since it guards no row.
---@return fun()
function replicas.pacer()
    local chunks, position = 0, nil
    return function()
        chunks = chunks + 1
        if chunks % PACE_CHUNKS == 0 then
            local wanted, deadline = position, host.clock() + PACE_TIME
            position = box.info.vclock
            if wanted then
                pcall(replicas.each, deadline, function(link)
                    await_replica(link, wanted, deadline)
                end)
            end
        end
    end
end

---A replica's side of `settle`.
---@param ids integer[]
---@param opts { timeout: number }
---@return { vclock: table }
function replicas.answer_settle(ids, opts)
    for _, id in ipairs(ids) do
        if buckets.status(id) ~= 'readonly' then
            error(errors.new('WRONG_BUCKET', id, 'it is not locked on ' .. state.instance.id), 0)
        end
    end
    local held = refs.drain(ids, host.clock() + math.min(opts.timeout, host.FOREVER))[1]
    if held then
        error(errors.new('WRONG_BUCKET', held, 'a write is using it on ' .. state.instance.id), 0)
    end
    return { vclock = box.info.vclock }
end

---Waits until no replica can write to the locked buckets, and this instance has what they wrote.
---@param ids integer[]
---@param drain_timeout number
---@param deadline number
function replicas.settle(ids, drain_timeout, deadline)
    replicas.await(deadline, function(link)
        local answer_by = math.min(deadline, host.clock() + drain_timeout + STALL_TIME)
        local answer =
            peers.ask(link, answer_by, 'bucket_test_send', ids, { timeout = drain_timeout })
        answer = answer or peers.ask(link, answer_by, 'storage_bucket_checkpoint', 0)
        if not replicas.await_own(answer.vclock, answer_by) then
            blame(link.instance, 'it has changes that this instance does not receive')
        end
    end)
end

---Those of the buckets that are not given up here yet, or that calls are still reading.
---@param ids integer[]
---@return { bids_not_ok: integer[] }
function replicas.answer_in_use(ids)
    local in_use = {}
    for _, id in ipairs(ids) do
        local status = buckets.status(id) or 'garbage'
        local references = (buckets.reads[id] or 0) + (buckets.writes[id] or 0)
        local is_given_up = status == 'sent' or status == 'garbage'
        if not is_given_up or references > 0 or buckets.is_busy(id) then
            table.insert(in_use, id)
        end
    end
    return { bids_not_ok = in_use }
end

---The set of those sent buckets that a call on some replica is still reading.
---@param ids integer[]
---@param deadline number
---@return table<integer, true>
function replicas.in_use(ids, deadline)
    local in_use = {}
    replicas.await(deadline, function(link)
        for _, id in ipairs(peers.ask(link, deadline, 'bucket_test_gc', ids).bids_not_ok) do
            in_use[id] = true
        end
    end)
    return in_use
end

---`vshard.storage.sync`. It needs nothing of the replicas but their replication.
---@param timeout number
---@return true?, vshard.Error?
function replicas.sync(timeout)
    local wanted, deadline = box.info.vclock, host.clock() + timeout
    for _, instance in pairs(replicas.others()) do
        while not vclock.covers(confirmed(instance, wanted), wanted) do
            if host.clock() >= deadline then
                return nil, errors.timeout()
            end
            host.sleep(POLL_PAUSE)
        end
    end
    return true
end

return replicas
