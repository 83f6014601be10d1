-- The recovery service: settles the buckets that a broken transfer left `readonly`, `sending` or
-- `receiving`. It runs on a master that has caught up.

local Service = require('vshard.service')
local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local inquiry = require('vshard.storage.inquiry')
local log = require('vshard.log')
local native = require('vshard.native')
local receive_upstream = require('vshard.storage.receive_upstream')
local state = require('vshard.storage.state')

-- A source that falls silent announces nothing.
local WATCH_PAUSE = 0.5

---The buckets that no transfer is working on, and whether there are any others on their way.
---@return integer[], boolean
local function stranded()
    local ids, is_any_moving = {}, false
    for status, traits in pairs(native.statuses) do
        for _, id in ipairs(traits.is_moving and buckets.list(status) or {}) do
            is_any_moving = true
            if not buckets.is_busy(id) and not receive_upstream.is_arriving(id) then
                table.insert(ids, id)
            end
        end
    end
    return ids, is_any_moving
end

local recovery = Service.single('recovery', function(service)
    local reign, ids, is_any_moving = state.reign, stranded()
    if not is_any_moving or not state.is_caught_up then
        return host.FOREVER
    elseif not ids[1] then
        return WATCH_PAUSE
    end
    service.activity = 'recovering'
    local decided, problem = inquiry.hold(ids)
    for _, case in ipairs(decided) do
        local verdict = case.verdict --[[@as table]]
        if inquiry.still_stands(case) then
            local ok, err =
                pcall(buckets.turn_all, reign, { case.id }, verdict.status, verdict.owner)
            if ok then
                local text = "recovery: a '%s' bucket, %s, is now '%s'"
                log.info(text, case.record.status, case.id, verdict.status)
            else
                problem = problem or errors.describe(err)
            end
        end
    end
    return nil, problem
end)

state.listen({ 'buckets', 'config', 'masters', 'role' }, 'recovery', function()
    recovery:set_running(state.is_configured and state.is_master)
    recovery:wakeup()
end)

return recovery
