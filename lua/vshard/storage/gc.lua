-- The collector: deletes the rows and the records of buckets that have left. A `sent` bucket is
-- kept until its new owner is known to have it on every replica, and no call here is reading it.

local Service = require('vshard.service')
local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local inquiry = require('vshard.storage.inquiry')
local refs = require('vshard.storage.call.refs')
local replicas = require('vshard.storage.replicas')
local rows = require('vshard.storage.bucket.rows')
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
    rows.check()
    local emptied, problem = {}, nil
    local ids, pace = buckets.list('garbage'), replicas.pacer()
    for position, id in ipairs(ids) do
        local function check()
            pace()
            state.check_authority(reign)
            if buckets.status(id) ~= 'garbage' then
                error(errors.new('WRONG_BUCKET', id, 'it is no longer garbage'), 0)
            end
        end
        if not buckets.is_busy(id) then
            local eraser = rows.eraser(id)
            local ok, err = pcall(function()
                repeat
                    check()
                until eraser:step()
            end)
            eraser:close()
            if ok then
                table.insert(emptied, id)
            elseif not problem then
                problem = errors.describe(err)
            end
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

---@return boolean
local function has_work()
    return buckets.list('sent', 1)[1] ~= nil or buckets.list('garbage', 1)[1] ~= nil
end

local gc = Service.single('gc', function(service)
    if not state.is_caught_up or not has_work() then
        return host.FOREVER
    end
    local reign = state.reign
    service.activity = 'collecting'
    -- What stops sent buckets, be it returned or raised, must not keep the garbage.
    local _, obstacle = pcall(give_up_sent, reign)
    local problem = delete_garbage(reign)
    if obstacle and not problem then
        problem = errors.describe(obstacle)
    end
    if has_work() then
        return nil, problem
    end
    return host.FOREVER, problem
end)

state.listen({ 'buckets', 'config', 'masters', 'role' }, 'gc', function()
    gc:set_running(state.is_configured and state.is_master)
    gc:wakeup()
end)

return gc
