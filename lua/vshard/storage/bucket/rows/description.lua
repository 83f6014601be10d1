-- Describes the sharded spaces, to be compared with another replicaset's: see src/schema.rs.

local schema = require('vshard.storage.bucket.rows.schema')

-- The module's own spaces are its own to keep in step.
local OWN_PREFIX = '_vshard_'

-- A format keeps a type as it was spelt.
local TYPE_BY_ALIAS = { num = 'unsigned', str = 'string', int = 'integer', ['*'] = 'any' }

---@param space any
---@return table[]
local function fields_of(space)
    local fields = {}
    for i, field in ipairs(space:format()) do
        local kind = (field.type or 'any'):lower()
        kind = (field.is_nullable and 'nullable ' or '') .. (TYPE_BY_ALIAS[kind] or kind)
        fields[i] = { name = field.name, kind = kind }
    end
    return fields
end

---@param index any
---@return table
local function describe_index(index)
    local parts = {}
    for i, part in ipairs(index.parts) do
        local collation = part.collation ~= 'none' and part.collation ~= 'binary' and part.collation
        parts[i] = {
            source = part.fieldno .. (part.path or '') .. (collation and ' by ' .. collation or ''),
            kind = (part.sort_order == 'desc' and 'descending ' or '') .. part.type,
        }
    end
    local kind = (index.unique and 'unique ' or '') .. index.type
    return { id = index.id, name = index.name, kind = kind, parts = parts }
end

---@param space any
---@return table[]
local function indexes_of(space)
    local indexes = {}
    for key, index in pairs(space.index) do
        if type(key) == 'number' then
            table.insert(indexes, describe_index(index))
        end
    end
    table.sort(indexes, function(a, b)
        return a.id < b.id
    end)
    return indexes
end

---It does not yield.
---@return table[] spaces By name, since their ids may differ from one replicaset to another.
return function()
    local spaces = {}
    for _, space in ipairs(schema.spaces()) do
        if space.name:sub(1, #OWN_PREFIX) ~= OWN_PREFIX then
            local fields, indexes = fields_of(space), indexes_of(space)
            table.insert(spaces, { name = space.name, fields = fields, indexes = indexes })
        end
    end
    table.sort(spaces, function(a, b)
        return a.name < b.name
    end)
    return spaces
end
