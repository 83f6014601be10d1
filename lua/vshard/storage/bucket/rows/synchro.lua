-- Tarantool 2.6.0 can forget an asynchronous transaction that waits behind a synchronous one.
-- When that one times out, the master rolls back later writes which its replicas have committed.
-- A transfer writes to `_bucket` and to every sharded space, so it must not bring that mix about.

local errors = require('vshard.error')
local state = require('vshard.storage.state')

local IS_AFFECTED = _TARANTOOL:find('^2%.6%.0%f[%D]') ~= nil

local synchro = {}

---@param spaces table<any, any>
---@param is_sync boolean
---@return any space
local function find(spaces, is_sync)
    for _, space in pairs(spaces) do
        if space.is_sync == is_sync then
            return space
        end
    end
end

---Raises an error if a transfer could make this instance's replicas diverge.
---@param sharded any[] The sharded spaces.
function synchro.check(sharded)
    local synchronous = IS_AFFECTED and find(box.space, true)
    local other = synchronous and find({ box.space._bucket, unpack(sharded) }, false)
    if other then
        local text = 'in replicaset %s, space %s is synchronous and %s is not, '
            .. 'which Tarantool 2.6.0 cannot replicate safely: upgrade it, or set is_sync on both'
        local reason = text:format(state.replicaset.id, synchronous.name, other.name)
        error(errors.new('TRANSFER_FAILED', reason), 0)
    end
end

---Whether a write to the space cannot bring that mix about.
---@param space any
---@return boolean
function synchro.permits(space)
    return not IS_AFFECTED or space.is_sync or not find(box.space, true)
end

return synchro
