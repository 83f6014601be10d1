-- Answers the questions of `cluster_status()` and the `vshard` command. It changes nothing.
-- src/status/report.rs and src/status/audit.rs describe the answers.

local breathe = require('vshard.storage.bucket.breathe')
local buckets = require('vshard.storage.bucket.records')
local describe_schema = require('vshard.storage.bucket.rows.description')
local digest = require('digest')
local host = require('vshard.host')
local late_writes = require('vshard.storage.bucket.late_writes')
local members = require('vshard.storage.members')
local msgpack = require('msgpack')
local native = require('vshard.native')
local problems = require('vshard.storage.status.problems')
local routers = require('vshard.storage.status.routers')
local rows = require('vshard.storage.bucket.rows')
local sizes = require('vshard.storage.host.sizes')
local state = require('vshard.storage.state')
local traffic = require('vshard.storage.bucket.traffic')

-- Bucket records in one answer.
local PAGE = 1000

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
    for status in pairs(native.statuses) do
        counts[status] = buckets.count(status)
    end
    local served = state.is_master and state.core:digest() or nil
    -- In the order in which records change, so that none is missed if this yields.
    for _, status in ipairs({ 'readonly', 'sending', 'receiving', 'sent', 'garbage' }) do
        for _, tuple in buckets.space().index.status:pairs(status) do
            -- An old record may know a replicaset by its UUID.
            local peer = state.cluster:find(tuple[3])
            if peer and not is_listed[peer] then
                is_listed[peer] = true
                table.insert(peers, peer.id)
            end
            breathe()
        end
    end
    for i, tuple in ipairs(records('status', 'pinned', { limit = native.NAMED_IN_ALERT })) do
        pinned[i] = tuple[1]
    end
    return { counts = counts, pinned = pinned, peers = peers, digest = served }
end

local parts = {}

---@return [string, table[]] digest_and_spaces
function parts.schema()
    local spaces = describe_schema()
    return { digest.sha1_hex(msgpack.encode(spaces)), spaces }
end

parts.router_config = routers.outline

---@return table
function parts.state()
    local condition = state.core:condition()
    local found = problems(condition)
    return {
        version = native.VERSION,
        is_read_only = box.info.ro,
        config_digest = native.outline_digest(state.config.native),
        schema_digest = state.is_master and parts.schema()[1] or nil,
        routers = state.is_master and routers.list() or nil,
        buckets = buckets.space() and bucket_summary(),
        stalled_replicas = state.is_master and members.stalled() or nil,
        waits_for = condition.waits_for,
        succession = condition.succession,
        ownership = condition.ownership,
        conflicts = members.conflicts(),
        position = { number = box.info.id, vclock = box.info.vclock, serves = state.says_master },
        rebalancer = condition.rebalancer,
        sender = condition.sender,
        locked_bucket = condition.locked_bucket,
        idle_reference = condition.idle_reference,
        large_transfers = condition.large_transfers,
        sent_by_hand = condition.sent_by_hand,
        bytes = sizes.total_bytes(),
        memory = sizes.memory(),
        schema_obstacle = found.obstacle,
        collector_problem = found.collector,
        late_writes = late_writes.summary(),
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
        entry.is_busy = state.core:is_busy(tuple[1])
        page[i] = { tuple[1], entry }
    end
    return page
end

---Rows of buckets of which there is no record here.
---@param timeout number
---@return table[]
function parts.stray_rows(timeout)
    return rows.strays(host.clock() + timeout)
end

---@param watch_time number
---@return vshard.Tally[]
function parts.traffic(watch_time)
    return traffic.tallies(watch_time)
end

---@param opts { part: string, arg: any }
---@return table
return function(opts)
    local part = type(opts) == 'table' and parts[opts.part]
    if not part then
        local names = "'state' | 'config' | 'schema' | 'buckets' | 'stray_rows' | 'traffic'"
        error(("Usage: _call('report', {part = %s})"):format(names), 0)
    end
    return part(host.lower(opts.arg))
end
