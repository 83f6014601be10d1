-- A master's side of `vshard load`: writes rows that a repair has saved to their bucket's owner.

local atomic = require('vshard.storage.bucket.atomic')
local key_def = require('key_def')
local native = require('vshard.native')
local receipt_spaces = require('vshard.storage.bucket.rows.receipt_spaces')
local refs = require('vshard.storage.bucket.refs')
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local shard_index = require('vshard.storage.bucket.rows.shard_index')

---@param space any
---@param id integer
---@param bytes string
---@param replaces boolean
---@return { written: integer, skipped: integer }
local function write_rows(space, id, bytes, replaces)
    local key_of, counts =
        shard_index.extractor(shard_index.get(space)), { written = 0, skipped = 0 }
    local primary, offset = key_def.new(space.index[0].parts), 0
    while offset < #bytes do
        local row
        offset, row = scan.must(native.rows.tuple(bytes, offset))
        if shard_index.bucket(key_of(row)) ~= id then
            error(("a row of '%s' is not of bucket %d here"):format(space.name, id), 0)
        end
        local present = space:get(primary:extract_key(row))
        -- Another bucket's row may have the same key, and is never replaced.
        local is_written = not present or replaces and shard_index.bucket(key_of(present)) == id
        if is_written then
            local err
            is_written, err = pcall(space.replace, space, row)
            if not is_written and err.code ~= box.error.TUPLE_FOUND then
                error(err, 0)
            end
        end
        local tally = is_written and 'written' or 'skipped'
        counts[tally] = counts[tally] + 1
    end
    return counts
end

---One transaction. A row is skipped if another has one of its unique keys.
---@param id integer
---@param space_name string
---@param rows any Their MessagePack, one after another.
---@param replaces boolean A row of the bucket gives way to one with its primary key.
---@return { written: integer, skipped: integer }?, vshard.Error?
return function(id, space_name, rows, replaces)
    if receipt_spaces.includes({ name = space_name }) and not receipt_spaces.get(space_name) then
        -- No call has asked for a receipt here, and the application's rows must not wait for that.
        return { written = 0, skipped = 0 }
    end
    local space = schema.space(space_name)
    local is_taken, refusal = refs.take_patiently(id, true)
    if not is_taken then
        return nil, refusal
    end
    local ok, counts = pcall(atomic, function()
        return write_rows(space, id, tostring(rows), replaces)
    end)
    refs.drop(id, true)
    if not ok then
        error(counts, 0)
    end
    return counts
end
