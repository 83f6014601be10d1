-- Fetches many rows at once, over all buckets: in a batch where the router has that, and otherwise
-- with an `is_async` call for each.

local rows = require('benches.node.rows')

local OPTIONS, ASYNC = { timeout = 30 }, { is_async = true }

local keys = {}

---@param calls table[]
---@return any[] results, table errors
local function call_each(calls)
    local results, errors = {}, {}
    for i, call in ipairs(calls) do
        results[i], errors[i] = vshard.router.callro(call[1], call[2], call[3], ASYNC)
    end
    for i = 1, #calls do
        if results[i] then
            local values, err = results[i]:wait_result(OPTIONS.timeout)
            results[i], errors[i] = values and values[1], err
        end
    end
    return results, errors
end

---@param work bench.CallWork
---@return bench.Caller
function keys.fetch(work)
    local data = { buckets = vshard.router.bucket_count(), rows = work.rows, bytes = work.bytes }
    local call_many, buckets = vshard.router.callro_many or call_each, {}
    for id = 1, work.rows do
        buckets[id] = rows.make(data, id)[2]
    end
    return function(number)
        local calls = {}
        for i = 1, work.keys do
            local id = (number * work.keys + i) % work.rows + 1
            calls[i] = { buckets[id], 'app.fetch', { id } }
        end
        local results, errors = call_many(calls, OPTIONS)
        for i, call in ipairs(calls) do
            local row = results[i]
            if not row or row[1] ~= call[3][1] or #row[3] ~= work.bytes then
                return false, errors[i]
            end
        end
        return true
    end
end

return keys
