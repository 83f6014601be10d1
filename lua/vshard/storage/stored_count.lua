-- The cluster's `bucket_count`, as each replicaset keeps it in `_schema`. With another count, keys
-- would hash to buckets that do not have their rows.

local errors = require('vshard.error')

-- Upstream ignores this key.
local KEY = 'vshard_bucket_count'

local stored_count = {}

---@return any count Nil until the cluster has stored it.
function stored_count.get()
    local row = box.space._schema:get(KEY)
    return row and row[2]
end

---@param count integer
function stored_count.put(count)
    if stored_count.get() ~= count then
        box.space._schema:replace({ KEY, count })
    end
end

---Why this instance's data cannot be served with that count, if it cannot.
---@param count integer
---@return vshard.Error?
function stored_count.refusal(count)
    local stored = stored_count.get()
    if stored ~= nil and stored ~= count then
        local text = 'bucket_count is %d, but this storage belongs to a cluster of %s buckets. '
            .. 'The count cannot change, so start it with bucket_count = %s'
        return errors.new('INVALID_CFG', text:format(count, tostring(stored), tostring(stored)))
    end
end

return stored_count
