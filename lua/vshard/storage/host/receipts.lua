-- `Host` on the spaces that hold receipts.

local buckets = require('vshard.storage.bucket.records')
local fiber = require('fiber')
local own_transaction = require('vshard.storage.host.own_transaction')
local receipt_spaces = require('vshard.storage.bucket.rows.receipt_spaces')
local refs = require('vshard.storage.bucket.refs')
local schema = require('vshard.storage.bucket.rows.schema')
local state = require('vshard.storage.state')

local ADMIN = 1
-- Receipts that one transaction deletes.
local CHUNK_ROWS = 1000

-- It is taken while the spaces are created or altered.
local lock = require('vshard.reload').keep('storage.receipts.lock', { fiber.channel(1) })[1]

local functions = { wall_time = fiber.time }

---@param bucket integer
---@param key string
---@return { digest: string, result: string? }?
function functions.receipt(bucket, key)
    local row = receipt_spaces.find(bucket, key)
    return row and { digest = row[4], result = row[5] }
end

---@param ids integer[]
---@return integer[]
function functions.buckets_with_receipts(ids)
    local found = {}
    for _, id in ipairs(ids) do
        local has_any = false
        for _, space in ipairs(receipt_spaces.all()) do
            has_any = has_any or space:select({ id }, { limit = 1 })[1] ~= nil
        end
        found[#found + 1] = has_any and id or nil
    end
    return found
end

---@return boolean
local function has_synchronous_rows()
    for _, space in ipairs(schema.spaces()) do
        if space.is_sync and not receipt_spaces.includes(space) then
            return true
        end
    end
    return false
end

---Creates the named spaces, and makes all of them synchronous where the application's are.
---@param names string[]
local function adjust(names)
    local is_sync = has_synchronous_rows()
    for _, name in ipairs(names) do
        if not receipt_spaces.get(name) then
            own_transaction(function()
                receipt_spaces.create(name, is_sync)
            end)
        end
    end
    for _, space in ipairs(receipt_spaces.all()) do
        if space.is_sync ~= is_sync then
            own_transaction(function()
                box.space._space:update(space.id, { { '=', 'flags', { is_sync = is_sync } } })
            end)
        end
    end
end

---@param names string[]
function functions.create_receipt_spaces(names)
    lock:put(true)
    local ok, err = pcall(box.session.su, ADMIN, adjust, names)
    lock:get()
    if not ok then
        error(err, 0)
    end
end

---Deletes those of the receipts whose buckets take writes, under references like any other write.
---@param space any
---@param rows any[]
---@return integer count
local function delete(space, rows)
    local may_delete, held, count = {}, {}, 0
    for _, row in ipairs(rows) do
        local id = row[1]
        if may_delete[id] == nil then
            local is_served = buckets.look_up_access(id) == buckets.WRITE
            may_delete[id] = is_served or buckets.get(id) == nil
            if is_served then
                buckets.writes[id], held[#held + 1] = (buckets.writes[id] or 0) + 1, id
            end
        end
    end
    local ok, err = pcall(own_transaction, function()
        for _, row in ipairs(rows) do
            if may_delete[row[1]] then
                space:delete({ row[1], row[2] })
                count = count + 1
            end
        end
    end)
    for _, id in ipairs(held) do
        refs.drop(id, true)
    end
    if not ok then
        error(err, 0)
    end
    return count
end

---@param space any
---@param time number
local function expire(space, time)
    local skipped = 0
    while true do
        local options = { iterator = 'LT', offset = skipped, limit = CHUNK_ROWS }
        local rows = space.index.expiry:select({ math.floor(time) }, options)
        if not (rows[1] and state.takes_writes) then
            return
        end
        skipped = skipped + #rows - delete(space, rows)
        fiber.yield()
    end
end

---@param time number
---@return 'no_spaces'|'done'
function functions.expire_receipts(time)
    local spaces = receipt_spaces.all()
    if spaces[1] and state.takes_writes and not box.info.ro then
        functions.create_receipt_spaces({})
        for _, space in ipairs(spaces) do
            box.session.su(ADMIN, expire, space, time)
        end
    end
    return spaces[1] and 'done' or 'no_spaces'
end

return functions
