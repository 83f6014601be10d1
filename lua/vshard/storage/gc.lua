-- The collector: deletes the rows and the records of buckets that have left. A `sent` bucket is
-- kept until its new owner is known to have it on every replica, and no call here is reading it.

local Service = require('vshard.service')
local buckets = require('vshard.storage.buckets')
local errors = require('vshard.error')
local host = require('vshard.host')
local inquiry = require('vshard.storage.inquiry')
local refs = require('vshard.storage.refs')
local replicas = require('vshard.storage.replicas')
local rows = require('vshard.storage.rows')
local state = require('vshard.storage.state')

local REPLICA_TIME = 10
-- Records that are deleted in one transaction.
local BATCH = 100

---Makes garbage of the sent buckets that nobody needs. Returns why another must wait.
---@param reign integer
---@return string?
local function give_up_sent(reign)
    local decided, problem = inquiry.hold(buckets.list('sent'))
    if not decided[1] then
        return problem
    end
    local ids, free = {}, {}
    for position, case in ipairs(decided) do
        ids[position] = case.id
    end
    local in_use = replicas.in_use(ids, host.clock() + REPLICA_TIME)
    for _, id in ipairs(refs.held(ids, buckets.reads)) do
        in_use[id] = true
    end
    for _, case in ipairs(decided) do
        if in_use[case.id] then
            problem = problem or ("bucket %d stays 'sent': a call is reading it"):format(case.id)
        elseif case.record.status == 'sent' and inquiry.still_stands(case) then
            table.insert(free, case.id)
        end
    end
    buckets.turn_all(reign, free, 'garbage')
    return problem
end

---Returns why a bucket could not be deleted, if one could not.
---@param reign integer
---@return string?
local function delete_garbage(reign)
    local spaces, emptied, problem = rows.spaces(), {}, nil
    local ids = buckets.list('garbage')
    for position, id in ipairs(ids) do
        local function check()
            state.check_authority(reign)
            if (buckets.get(id) or {}).status ~= 'garbage' then
                error(errors.new('WRONG_BUCKET', id, 'it is no longer garbage'), 0)
            end
        end
        if not buckets.is_busy(id) then
            local ok, err = pcall(rows.delete, id, spaces, check)
            if ok then
                table.insert(emptied, id)
            end
            problem = problem or not ok and errors.new('BUCKET_GC_ERROR', err).message or nil
        end
        if emptied[1] and (#emptied == BATCH or position == #ids) then
            buckets.change(reign, emptied, function(emptied_id)
                buckets.space():delete(emptied_id)
            end)
            emptied = {}
        end
    end
    return problem
end

local gc = Service.single('gc', function(service)
    local function has_work()
        return buckets.list('sent', 1)[1] or buckets.list('garbage', 1)[1]
    end
    if not state.is_caught_up or not has_work() then
        return host.FOREVER
    end
    local reign = state.reign
    service.activity = 'collecting'
    local _, waiting = pcall(give_up_sent, reign)
    local problem = delete_garbage(reign) or waiting and errors.describe(waiting)
    return not has_work() and host.FOREVER or nil, problem
end)

state.listen({ 'buckets', 'config', 'masters', 'role' }, 'gc', function()
    gc:set_running(state.is_configured and state.is_master)
    gc:wakeup()
end)

return gc
