-- Finds buckets' rows by the keys of a unique index. Keys travel as MessagePack, one after another,
-- and neither they nor the rows pass through Lua's decoder, which does not take every value.

local key_def = require('key_def')
local msgpack = require('msgpack')
local native = require('vshard.native')
local scan = require('vshard.storage.bucket.rows.scan')
local shard_index = require('vshard.storage.bucket.rows.shard_index')

---@class vshard.Found
---@field position integer Of its key.
---@field bucket integer
---@field bytes string

local keys = {}

---@param index any
---@param count? integer The first few; by default, all.
---@return { fieldno: integer, path: string? }[]
function keys.parts(index, count)
    local parts = {}
    for position = 1, count or #index.parts do
        local part = index.parts[position]
        parts[position] = { fieldno = part.fieldno, path = part.path }
    end
    return parts
end

---@param space any
---@param ids integer[]
---@return fun(tuple: any): integer? bucket_of Gives a row's bucket, if it is one of those.
local function selector(space, ids)
    local key_of, is_wanted = shard_index.extractor(shard_index.get(space)), {}
    for _, id in ipairs(ids) do
        is_wanted[id] = true
    end
    return function(tuple)
        local id = shard_index.bucket(key_of(tuple))
        return is_wanted[id] and id or nil --[[@as integer?]]
    end
end

---Yields on vinyl. A key may belong to a row of any other bucket, and then finds nothing.
---@param space any
---@param index_name? string By default, the primary one.
---@param ids integer[]
---@param bytes string
---@param enough number It stops at the key that brings the rows found to so many bytes.
---@return vshard.Found[]|{ used: integer }
function keys.find(space, index_name, ids, bytes, enough)
    local index = space.index[index_name or 0]
        or error(('space %s has no index %s here'):format(space.name, index_name), 0)
    local bucket_of, found, offset, size = selector(space, ids), { used = 0 }, 0, 0
    while offset < #bytes and size < enough do
        local tuple
        offset, tuple = scan.must(native.rows.get(space.id, index.id, bytes, offset))
        found.used = found.used + 1
        local id = tuple and bucket_of(tuple)
        if id then
            local row = msgpack.encode(tuple)
            found[#found + 1] = { position = found.used, bucket = id, bytes = row }
            size = size + #row
        end
    end
    return found
end

---@param rows string
---@param definition any
---@return { tuple: any, position: integer }[]
local function sorted(rows, definition)
    local list, offset = {}, 0
    while offset < #rows do
        local tuple
        offset, tuple = scan.must(native.rows.tuple(rows, offset))
        list[#list + 1] = { tuple = tuple, position = #list + 1 }
    end
    table.sort(list, function(a, b)
        return definition:compare(a.tuple, b.tuple) < 0
    end)
    return list
end

---Which primary keys belong to which deleted rows. A write names its key as its caller spelled it:
---in another case under a collation, or as a wider integer. So only the index can compare the two.
---@param space any
---@param bytes string The keys.
---@param rows string
---@return [integer, integer][] pairs The positions of a key and of its row.
function keys.match_deleted(space, bytes, rows)
    local definition, deleted = key_def.new(space.index[0].parts), nil
    local matches, offset, position = {}, 0, 0
    while offset < #bytes do
        local _, key = scan.must(native.rows.tuple(bytes, offset))
        local tuple
        offset, tuple = scan.must(native.rows.get(space.id, 0, bytes, offset))
        position = position + 1
        deleted = deleted or not tuple and sorted(rows, definition) or nil
        local low, high = 1, deleted and not tuple and #deleted or 0
        while deleted and low <= high do
            local middle = math.floor((low + high) / 2)
            local order = definition:compare_with_key(deleted[middle].tuple, key)
            matches[#matches + 1] = order == 0 and { position, deleted[middle].position } or nil
            low, high = order <= 0 and middle + 1 or low, order >= 0 and middle - 1 or high
        end
    end
    return matches
end

---@param found vshard.Found[]
---@return string rows One after another.
function keys.rows_of(found)
    local rows = {}
    for i, row in ipairs(found) do
        rows[i] = row.bytes
    end
    return table.concat(rows)
end

---The rows that are here now under the primary keys of those, if they are in the bucket.
---@param space any
---@param id integer
---@param rows string
---@return string rows
function keys.refresh(space, id, rows)
    local wanted = native.keys_of(keys.parts(space.index[0]), rows) or ''
    return keys.rows_of(keys.find(space, nil, { id }, wanted, math.huge))
end

---@param space any
---@param ids integer[]
---@return fun(row: string): boolean?, string rivals_of Tells whether a row of those buckets has the
---row's primary key, and which others share a unique key with it. Nil if another bucket's does.
function keys.rivalry(space, ids)
    local bucket_of, definitions = selector(space, ids), {}
    for id, index in pairs(space.index) do
        if type(id) == 'number' and index.unique and not index.func then
            -- A multikey index has no such definition, and its conflicts stay errors.
            local ok, definition = pcall(key_def.new, index.parts)
            definitions[index] = ok and definition or nil
        end
    end
    return function(row)
        local _, tuple = scan.must(native.rows.tuple(row, 0))
        local namesake, rivals = nil, {}
        for index, definition in pairs(definitions) do
            -- A key with a null in it is refused, and conflicts with nothing.
            local ok, rival = pcall(index.get, index, definition:extract_key(tuple))
            if ok and rival and not bucket_of(rival) then
                return nil, ''
            elseif ok and rival then
                rivals[msgpack.encode(rival)] = true
                namesake = index.id == 0 and msgpack.encode(rival) or namesake
            end
        end
        local others = {}
        for rival in pairs(rivals) do
            others[#others + 1] = rival ~= namesake and rival or nil
        end
        return namesake ~= nil, table.concat(others)
    end
end

---The first of the rows that this instance's shard index puts in another bucket.
---@param space any
---@param id integer
---@param rows string
---@param count integer
---@return string? row
function keys.find_misplaced(space, id, rows, count)
    local index, bucket_of, offset = shard_index.get(space), selector(space, { id }), 0
    local ids = not index.func and native.keys_of(keys.parts(index, 1), rows)
    -- Mostly they all spell their bucket id alike, and then the first speaks for the rest.
    local are_alike = ids and ids == ids:sub(1, #ids / count):rep(count)
    for _ = 1, are_alike and 1 or count do
        local tuple
        offset, tuple = scan.must(native.rows.tuple(rows, offset))
        if not bucket_of(tuple) then
            return msgpack.encode(tuple)
        end
    end
end

return keys
