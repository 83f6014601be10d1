-- Takes a reference on one instance of each replicaset that a map-reduce call covers. What follows
-- a setback is decided in src/routing/map.rs. A reference belongs to the connection that took it.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')

local shared = require('vshard.reload').keep('router.map', { last_reference = 0 })

-- A replica gets this part of the time to answer, and then another instance is asked.
local REPLICA_SHARE = 0.25

---@class vshard.Target
---@field replicaset vshard.Replicaset
---@field link vshard.Link
---@field buckets? integer[]
---@field is_replica? boolean
---@field future? vshard.Future The request for its reference.
---@field is_referenced? boolean A reference may exist there.

---The references of one attempt.
---@class vshard.Hold
---@field id integer
---@field targets vshard.Target[] In the order of turns.
---@field extra_time? number Present if it is meant for sharing: how long it outlasts the call.
---@field is_shared? boolean Every storage has agreed to that.

---@class vshard.MapCall
---@field router vshard.Router
---@field request vshard.Request
---@field deadline number
---@field is_write boolean
---@field prefers_replica boolean
---@field prefers_master? boolean
---@field cond vshard.Cond Wakes the caller at each reply.
---@field buckets? integer[] Absent if the call covers all.
---@field bucket_args? table<integer, any>
---@field hold? vshard.Hold
---@field waiters vshard.Waiter[] The requests to run the function, by target.
---@field readers? table<vshard.Replicaset, vshard.Request> Who has been tried in each replicaset.
---@field cause? { err: any, id: string? } The last setback.

local references = {}

---Ends the call with `nil, err, replicaset_id`.
---@param err any
---@param replicaset? vshard.Replicaset
function references.fail(err, replicaset)
    error({ err = errors.make(err), id = replicaset and replicaset.id }, 0)
end

local fail = references.fail

---@param job vshard.MapCall
---@param replicaset vshard.Replicaset
---@return vshard.Request
local function reader_request(job, replicaset)
    job.readers = job.readers or {}
    local request = job.readers[replicaset]
        or { func = '', deadline = job.deadline, needs_reads = true, is_internal = true }
    request.prefers_replica, request.prefers_master = job.prefers_replica, job.prefers_master
    job.readers[replicaset] = request
    return request
end

---Applies the remedy for a setback, and returns it unless it is to fail.
---@param job vshard.MapCall
---@param setback string|table<string, string>
---@param target? vshard.Target Absent if it concerns them all.
---@param err? any
---@return 'wait'|'pass_over'|'use_masters'
function references.remedy(job, setback, target, err)
    local replicaset, is_replica = target and target.replicaset, false
    for _, each in ipairs(target and { target } or job.hold.targets) do
        is_replica = is_replica or each.is_replica == true
    end
    local is_auto = replicaset ~= nil and replicaset.is_auto
    local remedy = native.map_remedy(
        setback,
        { is_write = job.is_write, is_replica = is_replica, is_auto = is_auto }
    )
    job.cause = err and { err = errors.make(err), id = replicaset and replicaset.id } or job.cause
    if remedy == 'fail' then
        fail(err, replicaset)
    elseif remedy == 'use_masters' then
        job.prefers_master, job.readers = true, nil
    elseif remedy == 'pass_over' and target and not job.is_write then
        choice.pass_over(reader_request(job, target.replicaset), target.link.instance)
    end
    if replicaset and type(setback) == 'table' then
        replicaset:recheck()
    end
    return remedy
end

---@param job vshard.MapCall
---@param replicaset vshard.Replicaset
---@return vshard.Link
local function await_link(job, replicaset)
    local link, err
    if not job.is_write then
        link, err = choice.link(replicaset, reader_request(job, replicaset))
    end
    -- A replica of another release cannot tell whether its reference has held.
    if job.is_write or (link and not link.instance.view.has_reads) then
        link = replicaset.write_link
        if not link then
            link, err = choice.link_to(replicaset, nil, job.deadline)
        end
    end
    if not link then
        fail(errors.name_of(err) and err or errors.timeout(errors.describe(err)), replicaset)
    end
    return link --[[@as vshard.Link]]
end

---@param job vshard.MapCall
---@return vshard.Target[]
local function choose_targets(job)
    local by_id, ids = {}, {}
    for id, replicaset in pairs(job.buckets and {} or job.router.cluster.replicasets) do
        by_id[id], ids[#ids + 1] = { replicaset = replicaset }, id
    end
    for _, bucket in ipairs(job.buckets or {}) do
        local replicaset, err = job.router.routes:locate(bucket, job.deadline, job.is_write)
        if not replicaset then
            fail(err)
        elseif by_id[replicaset.id] then
            table.insert(by_id[replicaset.id].buckets, bucket)
        else
            by_id[replicaset.id] = { replicaset = replicaset, buckets = { bucket } }
            ids[#ids + 1] = replicaset.id
        end
    end
    local targets = native.in_turn_order(ids)
    for i, id in ipairs(targets) do
        local target = by_id[id]
        targets[i], target.link = target, await_link(job, target.replicaset)
        target.is_replica = not job.is_write and target.link.instance ~= target.replicaset.master
    end
    return targets
end

---@param hold vshard.Hold
---@param first? integer Drop the references from this target on.
function references.drop(hold, first)
    for i = first or 1, #hold.targets do
        local target = hold.targets[i]
        if target.future then
            target.link:abandon(target.future, true)
        end
        if target.is_referenced then
            call.start(target.link, call.SERVICE, { 'storage_unref', hold.id }):discard()
        end
        target.future, target.is_referenced = nil, false
    end
end

---@param job vshard.MapCall
---@param target vshard.Target
---@param may_wait boolean Otherwise our storages answer `false` rather than wait.
local function request_reference(job, target, may_wait)
    local hold = job.hold --[[@as vshard.Hold]]
    local extra_time = not may_wait and hold.extra_time or nil
    local timeout = job.deadline - host.clock() + (extra_time or 0)
    local opts, args
    if target.link.instance.view.is_ours then
        opts = { may_wait = may_wait, is_read = not job.is_write, would_share = extra_time ~= nil }
    end
    if target.buckets then
        args = { 'storage_ref_make_with_buckets', hold.id, timeout, target.buckets, opts }
    else
        args = { 'storage_ref', hold.id, timeout, opts }
    end
    target.future = call.start(target.link, call.SERVICE, args, nil, job.cond)
    target.is_referenced = true
end

---All are asked for at once. If one is not free, the rest are taken one by one in the order in
---which transfers take their turns, so that neither waits for the other in a circle.
---@param job vshard.MapCall
---@param index integer
---@param replica_deadline number
---@return any answer Nil if the call should start over.
local function await_reference(job, index, replica_deadline)
    local hold = job.hold --[[@as vshard.Hold]]
    local target = hold.targets[index]
    if not target.future then
        request_reference(job, target, not target.is_replica)
        replica_deadline = host.clock() + (job.deadline - host.clock()) * REPLICA_SHARE
    end
    local answer, err, failure =
        call.finish(target.future, target.is_replica and replica_deadline or job.deadline)
    if answer == false then
        target.is_referenced = false
        local cause = target.is_replica and 'buckets are moving on ' .. target.link.instance.label
        if references.remedy(job, 'busy', target, cause or nil) ~= 'wait' then
            return nil
        end
        references.drop(hold, index)
        request_reference(job, target, true)
        answer, err, failure = call.finish(target.future, job.deadline)
    end
    if failure == 'timed_out' and target.is_replica then
        job.router.cluster.native:note_timeout(target.replicaset.id, target.link.instance.id)
    end
    if not answer then
        references.remedy(job, { no_reference = failure or 'other' }, target, err)
    end
    return answer or nil
end

---Takes the references, as `job.hold`. Returns false if the call should drop them and start over.
---@param job vshard.MapCall
---@param extra_time? number See `vshard.Hold`.
---@return boolean
function references.take(job, extra_time)
    local targets = choose_targets(job)
    shared.last_reference = shared.last_reference + 1
    job.hold = { id = shared.last_reference, targets = targets, extra_time = extra_time }
    for _, target in ipairs(targets) do
        request_reference(job, target, false)
    end
    local replica_deadline = host.clock() + (job.deadline - host.clock()) * REPLICA_SHARE
    local covered, is_placed, is_shared = 0, true, extra_time ~= nil
    for index, target in ipairs(targets) do
        local answer = await_reference(job, index, replica_deadline)
        if not answer then
            return false
        elseif target.buckets then
            for _, moved in ipairs(answer.moved) do
                job.router.routes:set(moved.id, job.router.cluster:find(moved.dst))
                is_placed = false
            end
        elseif type(answer) == 'table' then
            covered = covered + answer.shared
        else
            covered, is_shared = covered + answer, false
        end
    end
    local missing = job.router.config.options.bucket_count - covered
    if not is_placed then
        references.remedy(job, 'misplaced')
        return false
    elseif not job.buckets and missing ~= 0 then
        references.remedy(job, 'uncovered', nil, errors.new('UNKNOWN_BUCKETS', missing))
        return false
    end
    job.hold.is_shared = is_shared
    return true
end

return references
