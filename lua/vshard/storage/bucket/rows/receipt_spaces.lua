-- The spaces that hold receipts. A transaction cannot always span both engines, so each has one.
-- They are sharded by their primary index, and exist only once a call has asked for a receipt.

---A row is {bucket_id, key, expires_at, digest, result}.
local FORMAT = {
    { 'bucket_id', 'unsigned' },
    { 'key', 'string' },
    { 'expires_at', 'unsigned' },
    { 'digest', 'string' },
    { 'result', 'string', is_nullable = true },
}

local MEMTX, VINYL = unpack(require('vshard.native').RECEIPT_SPACES)

-- Tarantool keeps the ids from 256 to 511 for itself, and gives applications those above.
local OPTIONS = {
    [MEMTX] = { id = 240, engine = 'memtx' },
    [VINYL] = { id = 241, engine = 'vinyl' },
}

local receipt_spaces = { MEMTX = MEMTX, VINYL = VINYL }

---@param space any
---@return boolean
function receipt_spaces.includes(space)
    return OPTIONS[space.name] ~= nil
end

---@param name string
---@return any space Nil unless it is there, with both its indexes.
function receipt_spaces.get(name)
    local space = box.space[name]
    return space and space.index.expiry and space or nil
end

---@return any[]
function receipt_spaces.all()
    local spaces = { receipt_spaces.get(MEMTX) }
    spaces[#spaces + 1] = receipt_spaces.get(VINYL)
    return spaces
end

---The caller has begun a transaction, as admin.
---@param name string
---@param is_sync boolean
function receipt_spaces.create(name, is_sync)
    local options = OPTIONS[name] or error(('%s is no space for receipts'):format(name), 0)
    local space = box.schema.space.create(
        name,
        { id = options.id, engine = options.engine, format = FORMAT, is_sync = is_sync }
    )
    space:create_index('pk', { parts = { 'bucket_id', 'key' } })
    space:create_index('expiry', { parts = { 'expires_at' }, unique = false })
end

---May yield.
---@param bucket integer
---@param key string
---@return any row
function receipt_spaces.find(bucket, key)
    local memtx, vinyl = receipt_spaces.get(MEMTX), receipt_spaces.get(VINYL)
    return memtx and memtx:get({ bucket, key }) or vinyl and vinyl:get({ bucket, key })
end

return receipt_spaces
