-- A storage's side of `vshard.router.bootstrap`, and the creation of buckets. The router's plan
-- is kept in `_schema`, under a key that upstream ignores, until every replicaset has its part.

local atomic = require('vshard.storage.bucket.atomic')
local buckets = require('vshard.storage.bucket.records')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local msgpack = require('msgpack')
local schema = require('vshard.storage.setup.schema')
local state = require('vshard.storage.state')

local KEY = 'vshard_bootstrap'
local CHUNK = consts.BUCKET_CHUNK_SIZE

local bootstrap = {}

---Runs in the caller's transaction.
---@param first integer
---@param count integer
local function create_chunk(first, count)
    for id = first, first + count - 1 do
        buckets.admit(id, nil, 0)
        buckets.turn(id, 'active')
    end
end

---Creates buckets, a chunk to a transaction.
---@param first integer
---@param count integer
function bootstrap.create(first, count)
    for done = 0, count - 1, CHUNK do
        atomic(create_chunk, first + done, math.min(count - done, CHUNK))
    end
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

---@param plan vshard.Share[]
---@return vshard.Share
local function own_share(plan)
    for _, share in ipairs(plan) do
        if state.cluster:find(share[1]) == state.replicaset then
            return share
        end
    end
    error(errors.new('NO_SUCH_REPLICASET', state.replicaset.id), 0)
end

---Creates the next buckets of this replicaset's share. Returns whether it is complete. Until
---then the cluster lacks buckets, so no rebalancer moves any, and the count tells the progress.
---It is read anew for each chunk, since another router may be carrying out the same plan.
---@param plan vshard.Share[]
---@param most integer
---@return boolean
function bootstrap.bootstrap_create(plan, most)
    for _ = 1, most, CHUNK do
        local now = bootstrap.bootstrap_state()
        if not now.plan or msgpack.encode(now.plan) ~= msgpack.encode(plan) then
            error(errors.new('NON_EMPTY'), 0)
        elseif now.is_done then
            return true
        end
        local share = own_share(plan)
        local left = share[3] - now.count
        atomic(function()
            create_chunk(share[2] + now.count, math.min(left, CHUNK))
            box.space._schema:replace({ KEY, plan, left <= CHUNK })
        end)
    end
    return false
end

---@return true
function bootstrap.bootstrap_clear()
    bootstrap.bootstrap_state()
    box.space._schema:delete(KEY)
    return true
end

return bootstrap
