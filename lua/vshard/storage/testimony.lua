-- What this master tells another that is settling a bucket: see src/bucket/recovery.rs.

local buckets = require('vshard.storage.bucket.records')
local digest = require('digest')
local host = require('vshard.host')
local replicas = require('vshard.storage.replicas')
local state = require('vshard.storage.state')

-- Replicas that need longer are reported as behind, and the asker comes back.
local REPLICA_TIME = 1

---@class vshard.Testimony
---@field replicaset? string
---@field record? vshard.Record
---@field is_busy? boolean
---@field is_unreplicated? boolean
---@field deleted_generation? integer
---@field is_unknown? boolean
---@field knows_more? boolean

local testimony = {}

---@type table<vshard.Config, { ids: string[], digest: string }>
local rosters = setmetatable({}, { __mode = 'k' })

---The ids of the replicasets in the config, and a digest that spares sending them.
---@return { ids: string[], digest: string }
function testimony.roster()
    if not rosters[state.config] then
        local ids = {}
        for id in pairs(state.cluster.replicasets) do
            table.insert(ids, id)
        end
        table.sort(ids)
        rosters[state.config] = { ids = ids, digest = digest.sha1_hex(table.concat(ids, '\0')) }
    end
    return rosters[state.config]
end

---@param a? vshard.Record
---@param b? vshard.Record
---@return boolean
function testimony.is_same(a, b)
    if not a or not b then
        return a == b
    end
    return a.status == b.status and a.generation == b.generation and a.destination == b.destination
end

---@param ids integer[]
---@param roster_digest string The asker's.
---@return { buckets: vshard.Testimony[], replicasets: string[]? }
function testimony.give(ids, roster_digest)
    local reign, answers, is_any_here = state.await_authority(), {}, false
    for position, id in ipairs(ids) do
        local deleted = buckets.deleted(id)
        answers[position] = {
            record = buckets.get(id),
            is_busy = buckets.is_busy(id),
            deleted_generation = deleted and deleted.generation,
        }
        is_any_here = is_any_here or answers[position].record ~= nil or deleted ~= nil
    end
    if is_any_here then
        local is_replicated = pcall(replicas.await, host.clock() + REPLICA_TIME)
        state.check_authority(reign)
        for position, id in ipairs(ids) do
            local answer = answers[position]
            answer.is_unreplicated = not is_replicated or answer.is_busy
            answer.is_busy = answer.is_busy
                or buckets.is_busy(id)
                or not testimony.is_same(answer.record, buckets.get(id))
        end
    end
    local roster = testimony.roster()
    return { buckets = answers, replicasets = roster.digest ~= roster_digest and roster.ids or nil }
end

---The same for upstream's recovery, which asks about one bucket.
---@param id integer
---@return table?
function testimony.give_to_upstream(id)
    state.check_authority()
    local record = buckets.get(id)
    -- With no record there must be no result at all: the asker takes a null for a record.
    if record then
        return {
            id = id,
            status = record.status,
            generation = record.generation,
            is_transfering = buckets.is_busy(id) or nil,
        }
    end
end

return testimony
