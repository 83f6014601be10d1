-- Recent reads and writes by bucket, for `top_buckets`. Every reference to a bucket counts as
-- one. Writes that take none, as direct calls do, are watched for only while somebody asks.

local Service = require('vshard.service')
local buckets = require('vshard.storage.bucket.records')
local fiber = require('fiber')
local host = require('vshard.host')
local rows = require('vshard.storage.bucket.rows')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local state = require('vshard.storage.state')

-- Rates are over the present span of so many seconds, and the one before it.
local SPAN = 5
local LONGEST_WATCH = 5

local map_mt = { __serialize = 'map' }

---@alias vshard.Counts table<integer, integer> By bucket.
---@alias vshard.Tally { is_write: boolean, counts: vshard.Counts, seconds: number }

---@return vshard.Counts
local function new_counts()
    return setmetatable({}, map_mt)
end

---@class vshard.Traffic
---@field reads vshard.Counts Of the present span. The call path adds to these two.
---@field writes vshard.Counts
---@field since number
---@field earlier? { reads: vshard.Counts, writes: vshard.Counts, since: number }
local traffic = require('vshard.reload').keep('storage.traffic', {
    reads = new_counts(),
    writes = new_counts(),
    since = host.clock(),
})

---Empties a table in place, since the call path holds on to it.
---@param counts vshard.Counts
---@return vshard.Counts
local function take(counts)
    local taken = new_counts()
    for id, count in pairs(counts) do
        taken[id], counts[id] = count, nil
    end
    return taken
end

local rotation = Service.single('traffic', function()
    traffic.earlier =
        { reads = take(traffic.reads), writes = take(traffic.writes), since = traffic.since }
    traffic.since = host.clock()
    return SPAN
end)

function traffic.start()
    if not rotation:is_running() then
        traffic.since = host.clock()
        rotation:start()
    end
end

---@param space any
---@return fun(row: any): number?
local function bucket_finder(space)
    local index = shard_index.get(space)
    local part, key_of = index.parts[1], shard_index.extractor(index)
    local field = not part.path and not index.func and part.fieldno
    return function(row)
        local id = field and row[field]
        return type(id) == 'number' and id or shard_index.bucket(key_of(row))
    end
end

---The rows of memtx spaces that change with no reference to their bucket. Yields.
---@param seconds number
---@return vshard.Tally
local function watch(seconds)
    local counts, has_moved, triggers, began = new_counts(), {}, {}, host.clock()
    for _, space in ipairs(rows.usable_spaces()) do
        local bucket_of = space.engine == 'memtx' and bucket_finder(space)
        triggers[space] = bucket_of
                and function(old, new)
                    -- An error here would fail the user's write.
                    local ok, id = pcall(bucket_of, new or old)
                    if ok and id and buckets.is_id(id) and (buckets.writes[id] or 0) == 0 then
                        counts[id] = (counts[id] or 0) + 1
                    end
                end
            or nil
    end
    if next(triggers) then
        triggers[buckets.space()] = function(old, new)
            has_moved[(new or old)[1]] = true
        end
        for space, trigger in pairs(triggers) do
            space:on_replace(trigger)
        end
        pcall(fiber.sleep, seconds)
        for space, trigger in pairs(triggers) do
            pcall(space.on_replace, space, nil, trigger) -- It may have been dropped.
        end
        host.check_cancelled()
    end
    -- What transfers and the collector write is not traffic.
    for id in pairs(counts) do
        if has_moved[id] or buckets.look_up_access(id) < buckets.WRITE then
            counts[id] = nil
        end
    end
    return { is_write = true, counts = counts, seconds = host.clock() - began }
end

---A bucket's rate is the sum of its counts, each divided by its seconds.
---@param watch_time number How long a master watches for writes with no reference.
---@return vshard.Tally[]
function traffic.tallies(watch_time)
    local tallies = {}
    if state.is_master and buckets.space() then
        tallies[1] = watch(math.min(watch_time, LONGEST_WATCH))
    end
    local seconds = host.clock() - (traffic.earlier or traffic).since
    for _, span in ipairs({ traffic, traffic.earlier }) do
        table.insert(tallies, { is_write = false, counts = span.reads, seconds = seconds })
        table.insert(tallies, { is_write = true, counts = span.writes, seconds = seconds })
    end
    return tallies
end

return traffic
