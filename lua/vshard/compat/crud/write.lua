-- A storage's side of crud's writes of one row. Each is one statement, so it can run inside the
-- transaction that holds its receipt.

local wire = require('vshard.compat.crud.wire')

local write = {}

---Whether a call is such a write. If so, it readies crud for being called in a transaction.
---@param name string
---@param args any
---@return boolean
function write.prepare(name, args)
    local cache = name == wire.ENTRY
        and package.loaded['crud.common.sharding.storage_metadata_cache']
    if not (cache and wire.ROW_WRITES[args[2]]) then
        return false
    end
    -- At its first use the cache is filled from memtx, which a vinyl transaction cannot read.
    cache.get_sharding_func_hash(args[3])
    cache.get_sharding_key_hash(args[3])
    return true
end

return write
