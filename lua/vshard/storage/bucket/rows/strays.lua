-- Finds rows whose bucket has no record here.

local breathe = require('vshard.storage.bucket.breathe')
local buckets = require('vshard.storage.bucket.records')
local host = require('vshard.host')
local msgpack = require('msgpack')
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local shard_index = require('vshard.storage.bucket.rows.shard_index')

-- The search ends once it has found rows in this many buckets.
local MOST_STRAYS = 1000

---@alias vshard.Stray { space: string, bucket: string, rows: integer }

---@param key any What a row has in place of a bucket id, in a tuple.
---@return boolean
local function has_record(key)
    local id = shard_index.bucket(key)
    return id ~= nil and buckets.get(id) ~= nil
end

---@param index any
---@param key_of fun(row: any): any
---@return fun(): any next_key Steps along a tree, at a cost that does not grow with the rows.
local function tree_keys(index, key_of)
    local key
    return function()
        local row = index:select(key, { iterator = key and 'GT' or 'ALL', limit = 1 })[1]
        key = row and key_of(row)
        return key
    end
end

---@param space any
---@param key_of fun(row: any): any
---@return fun(): any next_key Gives every row's, since a hash or a bitset has no order.
local function all_keys(space, key_of)
    local step, source, position = space:pairs()
    return function()
        local row
        position, row = step(source, position)
        return position and key_of(row)
    end
end

---@param space any
---@param found vshard.Stray[]
---@param deadline number
local function search(space, found, deadline)
    local index, is_counted = shard_index.get(space), {}
    local key_of = shard_index.extractor(index)
    for key in index.type == 'TREE' and tree_keys(index, key_of) or all_keys(space, key_of) do
        if #found >= MOST_STRAYS then
            return
        elseif host.clock() > deadline then
            error('the search for stray rows ran out of time', 0)
        end
        local encoded = not has_record(key) and msgpack.encode(key)
        if encoded and not is_counted[encoded] then
            is_counted[encoded] = true
            local count = scan.count(space.id, index.id, encoded, math.huge)
            -- The bucket may have arrived while its rows were counted.
            if count > 0 and not has_record(key) then
                local bucket = key[1] == nil and 'null' or tostring(key[1])
                table.insert(found, { space = space.name, bucket = bucket, rows = count })
            end
            breathe(count)
        end
        breathe()
    end
end

---Passes over the spaces whose shard index cannot be used: they have an alert of their own.
---@param deadline number
---@return vshard.Stray[]
return function(deadline)
    local found = {}
    for _, space in ipairs(schema.usable_spaces()) do
        search(space, found, deadline)
    end
    return found
end
