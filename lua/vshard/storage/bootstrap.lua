-- A storage's side of `vshard.router.bootstrap`, and the creation of buckets. The router's plan
-- is kept in `_schema`, under a key that upstream ignores, until every replicaset has its part.

local atomic = require('vshard.storage.atomic')
local buckets = require('vshard.storage.buckets')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local msgpack = require('msgpack')
local schema = require('vshard.storage.schema')
local state = require('vshard.storage.state')

local KEY = 'vshard_bootstrap'

local bootstrap = {}

---Creates buckets, a chunk to a transaction. `at_end` runs inside the last one.
---@param first integer
---@param count integer
---@param at_end? fun()
function bootstrap.create(first, count, at_end)
    local next_id, last = first, first + count - 1
    repeat
        local chunk_end = math.min(next_id + consts.BUCKET_CHUNK_SIZE - 1, last)
        atomic(function()
            for id = next_id, chunk_end do
                buckets.admit(id, nil, 0)
                buckets.turn(id, 'active')
            end
            if at_end and chunk_end == last then
                at_end()
            end
        end)
        next_id = chunk_end + 1
    until next_id > last
end

---@return vshard.BootstrapState
function bootstrap.bootstrap_state()
    if not state.is_master then
        error(state.not_master(), 0)
    end
    schema.ensure()
    local stored = box.space._schema:get(KEY) or {}
    return { count = buckets.count(), is_ours = true, plan = stored[2], is_done = stored[3] }
end

---@param plan vshard.Share[]
---@return true
function bootstrap.bootstrap_plan(plan)
    local now = bootstrap.bootstrap_state()
    if now.count > 0 or now.is_done and msgpack.encode(now.plan) ~= msgpack.encode(plan) then
        error(errors.new('NON_EMPTY'), 0)
    end
    box.space._schema:replace({ KEY, plan, false })
    return true
end

---Creates the next buckets of this replicaset's share. Returns whether it is complete. Until
---then the cluster lacks buckets, so no rebalancer moves any, and the count tells the progress.
---@param plan vshard.Share[]
---@param most integer
---@return boolean
function bootstrap.bootstrap_create(plan, most)
    local now = bootstrap.bootstrap_state()
    if not now.plan or msgpack.encode(now.plan) ~= msgpack.encode(plan) then
        error(errors.new('NON_EMPTY'), 0)
    elseif now.is_done then
        return true
    end
    for _, share in ipairs(plan) do
        if state.cluster:find(share[1]) == state.replicaset then
            local left = math.max(share[3] - now.count, 0)
            bootstrap.create(share[2] + now.count, math.min(left, most), function()
                box.space._schema:replace({ KEY, plan, left <= most })
            end)
            return left <= most
        end
    end
    error(errors.new('NO_SUCH_REPLICASET', state.replicaset.id), 0)
end

---@return true
function bootstrap.bootstrap_clear()
    bootstrap.bootstrap_state()
    box.space._schema:delete(KEY)
    return true
end

return bootstrap
