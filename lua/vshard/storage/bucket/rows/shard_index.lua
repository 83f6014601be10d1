-- Which spaces are sharded, and whether their shard index finds each row of a bucket exactly once.

local decimal = require('decimal')
local errors = require('vshard.error')
local ffi = require('ffi')
local key_def = require('key_def')
local receipt_spaces = require('vshard.storage.bucket.rows.receipt_spaces')
local state = require('vshard.storage.state')

-- Above this, one float32 stands for several whole numbers.
local MOST_FLOAT32 = 2 ^ 24

-- How Tarantool refuses a key that a type of fixed size cannot hold.
local IS_UNFIT = { KEY_PART_VALUE_OUT_OF_RANGE = true, KEY_PART_IRREPRESENTABLE_VALUE = true }

---@type table<string, any> For each type that can hold a bucket id, what makes its key.
local KEY_BY_TYPE = {}
for names, to_key in pairs({
    ['unsigned integer number scalar'] = tonumber,
    ['int8 int16 int32 int64 uint8 uint16 uint32 uint64'] = tonumber,
    ['decimal decimal32 decimal64 decimal128 decimal256'] = decimal.new,
    ['double float64'] = ffi.typeof('double'),
    ['float32'] = ffi.typeof('float'),
}) do
    for name in names:gmatch('%S+') do
        KEY_BY_TYPE[name] = to_key
    end
end

local shard_index = {}

---An index with the configured name marks its space as sharded, whatever it is like. A number is
---no such sign, since most spaces have an index of that number: there the type must fit too.
---@param space any
---@return any index Nil if the space is not sharded.
function shard_index.find(space)
    if receipt_spaces.includes(space) then
        return space.index.expiry and space.index[0]
    end
    local wanted = state.config.options.shard_index
    local is_users = space.id > box.schema.SYSTEM_ID_MAX and space.name ~= '_bucket'
    local index = is_users and space.index[wanted]
    return index and (type(wanted) == 'string' or KEY_BY_TYPE[index.parts[1].type]) and index or nil
end

---@param index any
---@return string? flaw Why it cannot be used.
function shard_index.flaw(index)
    local parts = index.parts
    if not KEY_BY_TYPE[parts[1].type] then
        return ('begins with a part of type %s, which cannot hold a bucket id'):format(
            parts[1].type
        )
    elseif parts[1].type == 'float32' and state.config.options.bucket_count >= MOST_FLOAT32 then
        return 'begins with a part of type float32, which cannot tell so many buckets apart'
    elseif index.type == 'HASH' and parts[2] then
        return 'is a hash of several parts, which cannot be searched by the first'
    end
    local func = index.func and box.func[index.func.fid]
    for position, part in ipairs(parts) do
        if func and func.is_multikey or part.path and part.path:find('[*]', 1, true) then
            return 'is multikey, so it may list a row twice or not at all'
        elseif position > 1 and part.exclude_null then
            return ('leaves out the rows that have a null in its part %d'):format(position)
        end
    end
end

---Raises an error unless the space is sharded, and its index can be used.
---@param space any
---@return any index
function shard_index.get(space)
    local index = shard_index.find(space)
        or error(('space %s is not sharded here'):format(space.name), 0)
    local flaw = shard_index.flaw(index)
    if flaw then
        local text = 'in replicaset %s, index %s of space %s %s'
        local reason = text:format(state.replicaset.id, index.name, space.name, flaw)
        error(errors.new('TRANSFER_FAILED', reason), 0)
    end
    return index
end

---@param index any
---@param id integer
---@return any[]? key That finds the bucket's rows. Nil if there can be none.
function shard_index.key(index, id)
    local parts = index.parts
    local key = { KEY_BY_TYPE[parts[1].type](id) }
    if parts[1].type:find('%d') then
        local ok, err = pcall(parts.validate_key, parts, key)
        return (ok or not IS_UNFIT[err.name]) and key or nil
    end
    return key
end

---@param index any
---@return fun(row: any): any key_of Gives a tuple of what the row has in place of a bucket id.
function shard_index.extractor(index)
    local part = index.parts[1]
    local def = key_def.new({
        { fieldno = part.fieldno, path = part.path, type = 'scalar', is_nullable = true },
    })
    local func = index.func and box.func[index.func.fid]
    return function(row)
        return def:extract_key(func and box.tuple.new(func:call({ row })) or row)
    end
end

---@param key any From an extractor.
---@return number? id Nil if it is no number.
function shard_index.bucket(key)
    local value = key[1]
    if type(value) == 'cdata' then
        return tonumber(tostring(value))
    end
    return type(value) == 'number' and value or nil
end

return shard_index
