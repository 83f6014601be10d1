-- Keeps clients' writes off the sharded spaces while this master takes over, and off the buckets
-- that it withholds. Those of crud take no reference, so nothing else would stop them. The
-- triggers exist only for that time.

local buckets = require('vshard.storage.bucket.records')
local key_def = require('key_def')
local rows = require('vshard.storage.bucket.rows')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local state = require('vshard.storage.state')

---@type table<any, function> By space.
local triggers = require('vshard.reload').keep('storage.guard', {})

---@param space any
---@return fun(old: any, new: any)
local function guard_of(space)
    local shard_key
    return function(old, new)
        if box.session.type() ~= 'binary' then
            return
        elseif state.is_taking_over or state.is_being_promoted then
            error(select(2, state.core:not_master()), 0)
        end
        shard_key = shard_key or key_def.new({ shard_index.find(space).parts[1] })
        local id = tonumber(tostring(shard_key:extract_key(new or old)[1]))
        if buckets.withheld[id] then
            error(select(2, state.core:refusal(id, true)), 0)
        end
    end
end

---Sets or removes the triggers. Does not yield.
return function()
    if state.is_taking_over or state.is_being_promoted or next(buckets.withheld) then
        for _, space in ipairs(rows.usable_spaces()) do
            triggers[space] = triggers[space] or space:on_replace(guard_of(space))
        end
        return
    end
    for space, trigger in pairs(triggers) do
        triggers[space] = nil
        -- The space may have been dropped.
        pcall(space.on_replace, space, nil, trigger)
    end
end
