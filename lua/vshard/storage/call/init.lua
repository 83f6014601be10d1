-- `vshard.storage.call`: runs a user's function under a reference to its bucket. The usual call
-- takes and drops its reference here; anything else is left to `bucket/refs.lua`.

local buckets = require('vshard.storage.bucket.records')
local invoke = require('vshard.storage.invoke')
local once = require('vshard.storage.call.once')
local refs = require('vshard.storage.bucket.refs')
local state = require('vshard.storage.state')
local traffic = require('vshard.storage.bucket.traffic')

local access, reads, writes, spoilt = buckets.access, buckets.reads, buckets.writes, buckets.spoilt
local recent_reads, recent_writes = traffic.reads, traffic.writes
local READ, WRITE = buckets.READ, buckets.WRITE
local ONCE = require('vshard.cluster.link').ONCE

---Returns true and up to three results; `false, err` if the function failed; `nil, err` if it
---was refused.
---@param id integer
---@param mode 'read'|'write'
---@param name string
---@param args? any[]
---@param keeps_tuples? boolean For a batch: see `invoke`.
---@return boolean?, any, any, any
return function(id, mode, name, args, keeps_tuples)
    local counts = reads
    local allowed
    if mode == 'write' then
        counts = writes
        allowed = access[id] == WRITE and state.takes_writes
    else
        allowed = mode == 'read' and (access[id] or 0) >= READ
    end
    if allowed and state.is_enabled and state.is_configured and state.life ~= 'closed' then
        counts[id] = (counts[id] or 0) + 1
        local tally = counts == writes and recent_writes or recent_reads
        tally[id] = (tally[id] or 0) + 1
    else
        state.check_open()
        state.check_alive()
        local is_taken, refusal = refs.take(id, refs.is_write(mode))
        if refusal and refusal.name == 'STORAGE_IS_DISABLED' then
            -- Other routers try another instance only if this error is raised.
            error(refusal, 0)
        elseif not is_taken then
            return nil, refusal
        end
    end

    local ok, first, second, third
    if name == ONCE and counts == writes then
        ok, first, second, third = once(id, args, keeps_tuples)
    else
        ok, first, second, third = invoke(name, args, keeps_tuples)
    end

    local count = counts[id]
    if count and count > 0 and access[id] == WRITE and not (state.is_draining or spoilt[id]) then
        counts[id] = count - 1
    else
        local is_dropped, err = refs.drop(id, counts == writes)
        if not is_dropped then
            ---@cast err vshard.Error
            err.prev = not ok and first or nil
            return nil, err
        end
    end
    if third ~= nil then
        return ok, first, second, third
    elseif second ~= nil then
        return ok, first, second
    elseif first ~= nil then
        return ok, first
    end
    return ok
end
