-- Answers the questions of `cluster_status()` and the `vshard` command. It changes nothing.
-- src/status/report.rs and src/status/audit.rs describe the answers.

local buckets = require('vshard.storage.bucket.records')
local catch_up = require('vshard.storage.catch_up')
local host = require('vshard.host')
local key_def = require('key_def')
local mover = require('vshard.storage.mover')
local native = require('vshard.native')
local rebalancer = require('vshard.storage.rebalancer')
local replicas = require('vshard.storage.replicas')
local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')

-- Bucket records in one answer, and index lookups between two yields.
local PAGE = 1000
-- The search for stray rows ends once it has found them in this many buckets.
local MOST_STRAYS = 1000

---@param index string
---@param key any
---@param opts? table
---@return any[] tuples Of `_bucket`, which a new replica may not have yet.
local function records(index, key, opts)
    local space = buckets.space()
    return space and space.index[index]:select(key, opts) or {}
end

---@return table
local function bucket_summary()
    local counts, pinned, peers, is_listed = {}, {}, {}, {}
    for status, traits in pairs(native.statuses) do
        counts[status] = buckets.count(status)
        for _, tuple in ipairs(traits.is_writable and {} or records('status', status)) do
            -- An old record may know a replicaset by its UUID.
            local peer = state.cluster:find(tuple[3])
            if peer and not is_listed[peer] then
                is_listed[peer] = true
                table.insert(peers, peer.id)
            end
        end
    end
    for i, tuple in ipairs(records('status', 'pinned', { limit = native.NAMED_IN_ALERT })) do
        pinned[i] = tuple[1]
    end
    return { counts = counts, pinned = pinned, peers = peers }
end

local parts = {}

---@return table
function parts.state()
    return {
        version = native.VERSION,
        is_read_only = box.info.ro,
        config_digest = native.outline_digest(state.config.native),
        buckets = buckets.space() and bucket_summary(),
        stalled_replicas = state.is_master and replicas.stalled() or nil,
        waits_for = state.is_master and catch_up.waits_for() or nil,
        rebalancer = rebalancer.report(),
        sender = mover.progress(),
    }
end

---@return table
function parts.config()
    return native.outline(state.config.native)
end

---The next page of `{id, record}`. An empty one is the last.
---@param after? integer
---@return table[]
function parts.buckets(after)
    local page = {}
    for i, tuple in ipairs(records('pk', after, { iterator = 'GT', limit = PAGE })) do
        local entry = buckets.get(tuple[1]) --[[@as table]]
        entry.is_busy = buckets.is_busy(tuple[1])
        page[i] = { tuple[1], entry }
    end
    return page
end

---@param bucket any What a row has in place of a bucket id.
---@return boolean
local function has_record(bucket)
    return type(bucket) == 'number' and buckets.get(bucket) ~= nil
end

---Steps from bucket to bucket along the index, so its cost does not grow with the rows.
---@param space any
---@param found table[]
---@param deadline number
local function find_strays(space, found, deadline)
    local index = space.index[state.config.options.shard_index]
    local key_of = key_def.new({ index.parts[1] })
    local row, steps = index:min(), 0
    while row ~= nil and #found < MOST_STRAYS do
        local key = key_of:extract_key(row)
        local count = has_record(key[1]) and 0 or index:count(key)
        -- Counting yields in vinyl, and the bucket may have arrived meanwhile.
        if count > 0 and not has_record(key[1]) then
            local bucket = key[1] == nil and 'null' or tostring(key[1])
            table.insert(found, { space = space.name, bucket = bucket, rows = count })
        end
        steps = steps + 1
        if steps % PAGE == 0 then
            host.sleep(0)
            if host.clock() > deadline then
                error('the search for stray rows ran out of time', 0)
            end
        end
        row = index:select(key, { iterator = 'GT', limit = 1 })[1]
    end
end

---Rows of buckets of which there is no record here.
---@param timeout number
---@return table[]
function parts.stray_rows(timeout)
    local found, deadline = {}, host.clock() + timeout
    for _, space in ipairs(rows.spaces()) do
        find_strays(space, found, deadline)
    end
    return found
end

---@param opts { part: string, arg: any }
---@return table
return function(opts)
    local part = type(opts) == 'table' and parts[opts.part]
    if not part then
        error("Usage: _call('report', {part = 'state' | 'config' | 'buckets' | 'stray_rows'})", 0)
    end
    return part(host.lower(opts.arg))
end
