-- The rows of a space that a view shows. A row of a bucket with no record here belongs to no
-- transfer, and is not hidden.

local breathe = require('vshard.storage.bucket.breathe')
local buckets = require('vshard.storage.bucket.records')
local scan = require('vshard.storage.bucket.rows.scan')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local state = require('vshard.storage.state')

-- So many hidden rows are counted one by one without a yield.
local MOST_ROWS_AT_ONCE = 10000

local visible = {}

---@param index any
---@return fun(row: any): number?
local function bucket_reader(index)
    local field, key_of = not index.func and index.parts[1].fieldno, shard_index.extractor(index)
    return function(row)
        local id = field and row[field]
        return type(id) == 'number' and id or shard_index.bucket(key_of(row))
    end
end

---The test may yield after a row that it hides.
---@param run vshard.ViewRun
---@param space any
---@return fun(row: any): boolean is_visible
function visible.test(run, space)
    local bucket_of
    return function(row)
        local hidden = run:hidden_buckets()
        if not hidden then
            return true
        elseif bucket_of == nil then
            local index = shard_index.find(space)
            bucket_of = index and bucket_reader(index) or false
        end
        if bucket_of and hidden[bucket_of(row)] then
            breathe()
            return false
        end
        return true
    end
end

---Whether a row matches, and whether to stop.
---@alias vshard.RowFilter fun(row: any): boolean, boolean

---A filter that also matches no hidden row.
---@param run vshard.ViewRun
---@param space any
---@param filter vshard.RowFilter
---@return vshard.RowFilter
function visible.restrict(run, space, filter)
    local is_visible
    local clear_at = not run:hidden_buckets() and buckets.changes
    return function(row)
        if clear_at == buckets.changes then
            return filter(row)
        end
        is_visible = is_visible or visible.test(run, space)
        local is_match, is_end = filter(row)
        return is_match and is_visible(row), is_end
    end
end

---It does not yield.
---@param index any
---@param ids table<integer, true>
---@return integer? count Nil if that would take long.
local function count_at_once(index, ids)
    -- The release that brought `offset_of` also counts a tree's range without walking it.
    local is_quick, total = index.type == 'TREE' and index.offset_of, 0
    for id in pairs(ids) do
        local key = shard_index.key(index, id)
        if key and is_quick then
            total = total + index:count(key)
        elseif key then
            total = total + index:pairs(key):take(MOST_ROWS_AT_ONCE + 1 - total):length()
            if total > MOST_ROWS_AT_ONCE then
                return nil
            end
        end
    end
    return total
end

---The visible rows of a memtx space. May yield.
---@param run vshard.ViewRun
---@param space any
---@return integer
function visible.count(run, space)
    local hidden = run:hidden_buckets()
    local index = hidden and shard_index.find(space)
    local unwanted = not (hidden and index) and 0 or count_at_once(index, hidden --[[@as table]])
    if unwanted then
        return space:len() - unwanted
    end
    -- Hidden rows come and go during a yield, so it is the others that are counted.
    local total = 0
    for id = 1, state.config.options.bucket_count do
        local count = 0
        if run:shows(id) then
            local space_id, index_id, key = scan.range(space, id)
            count = scan.count(space_id, index_id, key, math.huge)
        end
        total = total + count
        breathe(count)
    end
    return total
end

return visible
