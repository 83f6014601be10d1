-- The triggers that refuse writes to the sharded spaces: all of them while this master takes over,
-- and otherwise those to a bucket that it withholds or has fenced. They exist only for that time.
--
-- They refuse only clients, whose writes through crud take no reference, and code that holds one.
-- An error would end a background fiber of the application, which expects none.

local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local invoke = require('vshard.storage.invoke')
local refs = require('vshard.storage.bucket.refs')
local rows = require('vshard.storage.bucket.rows')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local state = require('vshard.storage.state')
local write = require('vshard.storage.bucket.rows.write')

-- With any trigger on a vinyl space, these releases crash on a transaction that begins by deleting
-- an absent key. There crud takes references anyway.
local SPARES_VINYL = _TARANTOOL:find('^2%.6%.[0-2]%f[%D]') or _TARANTOOL:find('^2%.7%.[01]%f[%D]')

local INVOKE_SOURCE = debug.getinfo(invoke, 'S').source

---@type table<any, function> By space.
local triggers = require('vshard.reload').keep('storage.guard', {})

---Whether the running fiber is inside a routed call. Its stack tells, so calls need not.
---@return boolean
local function is_in_call()
    for level = 2, math.huge do
        local frame = debug.getinfo(level, 'S')
        if not frame or frame.source == INVOKE_SOURCE then
            return frame ~= nil
        end
    end
    return false
end

---@param space any
---@return fun(old: any, new: any)
local function guard_of(space)
    local key_of = shard_index.extractor(shard_index.find(space))
    ---@param row any
    ---@param is_client boolean
    local function check(row, is_client)
        -- After a change of the schema a row may not fit `key_of`.
        local fits, key = pcall(key_of, row)
        local id = (fits and shard_index.bucket(key)) --[[@as integer]]
        if is_client and id and buckets.is_withheld(id) and not write.is_running() then
            error(select(2, state.core:refusal(id, true)), 0)
        elseif buckets.fenced[id] and (is_client or refs.is_held(id) or is_in_call()) then
            -- `_bucket` cannot be read in a vinyl transaction, so this names no destination.
            error(errors.new('TRANSFER_IS_IN_PROGRESS', id), 0)
        end
    end
    return function(old, new)
        local session = box.session.type()
        if session == 'applier' then
            return
        elseif session == 'binary' and (state.is_taking_over or state.is_being_promoted) then
            error(select(2, state.core:not_master()), 0)
        end
        check(old or new, session == 'binary')
        check(new or old, session == 'binary')
    end
end

---Sets or removes the triggers. Does not yield.
return function()
    local is_closed = state.is_taking_over or state.is_being_promoted
    if is_closed or buckets.withholds_all or next(buckets.withheld) or next(buckets.fenced) then
        for _, space in ipairs(rows.usable_spaces()) do
            if not (SPARES_VINYL and space.engine == 'vinyl') then
                triggers[space] = triggers[space] or space:on_replace(guard_of(space))
            end
        end
        return
    end
    for space, trigger in pairs(triggers) do
        triggers[space] = nil
        -- The space may have been dropped.
        pcall(space.on_replace, space, nil, trigger)
    end
end
