-- The orders that foreign keys demand. Tarantool checks a key at each statement, so a row must be
-- inserted after the rows that it refers to, and deleted before them.

local breathe = require('vshard.storage.bucket.breathe')
local key_def = require('key_def')
local msgpack = require('msgpack')

---@class vshard.ForeignKey
---@field parent integer The id of the space that it refers to.
---@field fields table<string|integer, string|integer> The parent's by the child's; numbered from 0.

---@class vshard.SpaceGroup One space, or all those that refer to each other in a circle.
---@field [integer] any
---@field is_circular boolean No order of spaces will do: the rows must be put in order.
---@field has_keys boolean

---@class vshard.HeldRow
---@field space any
---@field bucket integer
---@field tuple any
---@field depth? integer The length of the longest chain of references that begins with it.

local foreign_keys = {}

---@type table<any, { definition: any, keys: vshard.ForeignKey[] }> By space.
local known = setmetatable({}, { __mode = 'k' })

---@param space any
---@return vshard.ForeignKey[]
local function keys_of(space)
    local definition = box.space._vspace:get(space.id)
    if definition == nil then
        return {}
    elseif known[space] and known[space].definition == definition then
        return known[space].keys
    end
    local keys = {}
    local function add(parent, fields)
        table.insert(keys, { parent = parent ~= 0 and parent or space.id, fields = fields })
    end
    for _, key in pairs(definition.flags.foreign_key or {}) do
        add(key.space, key.field)
    end
    for position, field in ipairs(definition.format) do
        for _, key in pairs(type(field.foreign_key) == 'table' and field.foreign_key or {}) do
            if type(key) == 'table' then
                add(key.space, { [position - 1] = key.field })
            end
        end
    end
    known[space] = { definition = definition, keys = keys }
    return keys
end

---Tarjan's strongly connected components, each after those that it refers to.
---@param spaces any[] In the order that is kept where keys allow.
---@return vshard.SpaceGroup[]
function foreign_keys.group(spaces)
    local by_id, groups, stack, lowest = {}, {}, {}, {}
    for _, space in ipairs(spaces) do
        by_id[space.id] = space
    end
    local function visit(space)
        local keys, position, is_circular = keys_of(space), #stack + 1, false
        stack[position], lowest[space] = space, position
        for _, key in ipairs(keys) do
            local parent = by_id[key.parent]
            if parent then
                lowest[space] = math.min(lowest[parent] or visit(parent), lowest[space])
                is_circular = is_circular or lowest[parent] ~= math.huge
            end
        end
        if lowest[space] == position then
            local group = { is_circular = is_circular, has_keys = keys[1] ~= nil }
            for i = position, #stack do
                table.insert(group, stack[i])
                lowest[stack[i]], stack[i] = math.huge, nil
            end
            table.insert(groups, group)
        end
        return lowest[space]
    end
    for _, space in ipairs(spaces) do
        if not lowest[space] then
            visit(space)
        end
    end
    return groups
end

---@param space any
---@param field string|integer
---@return integer? fieldno From 1.
local function field_number(space, field)
    if type(field) == 'number' then
        return field + 1
    end
    for position, entry in ipairs(space:format()) do
        if entry.name == field then
            return position
        end
    end
end

---@param fieldno integer
---@param path? string
---@return table part That takes the field as it is, from any tuple that a key could be in.
local function any_part(fieldno, path)
    return { fieldno = fieldno, path = path, type = 'scalar', is_nullable = true }
end

---Looks a row's parent up as Tarantool does: in a unique index of exactly the key's fields.
---@param space any
---@param key vshard.ForeignKey
---@return (fun(tuple: any): any)?
local function parent_finder(space, key)
    local parent, own_field, size = box.space[key.parent], {}, 0
    for own, foreign in pairs(key.fields) do
        own_field[field_number(parent, foreign) or 0], size = field_number(space, own), size + 1
    end
    for _, index in pairs(parent.index) do
        local parts = {}
        for _, part in ipairs(index.parts) do
            parts[#parts + 1] = own_field[part.fieldno] and any_part(own_field[part.fieldno])
        end
        if index.unique and not index.func and #index.parts == size and #parts == size then
            local def = key_def.new(parts)
            return function(tuple)
                local wanted = def:extract_key(tuple)
                for position = 1, size do
                    if wanted[position] == nil then
                        return nil
                    end
                end
                return index:get(wanted)
            end
        end
    end
end

---@param group vshard.SpaceGroup
---@param held vshard.HeldRow[]
---@return fun(row: vshard.HeldRow): vshard.HeldRow[] parents_of Those among `held`.
local function link(group, held)
    local primary_keys, by_key, finders = {}, {}, {}
    for _, space in ipairs(group) do
        local parts = {}
        for position, part in ipairs(space.index[0].parts) do
            parts[position] = any_part(part.fieldno, part.path)
        end
        primary_keys[space.id], by_key[space.id], finders[space.id] = key_def.new(parts), {}, {}
    end
    for _, space in ipairs(group) do
        for _, key in ipairs(keys_of(space)) do
            finders[space.id][key] = by_key[key.parent] and parent_finder(space, key)
        end
    end
    local function name_of(space_id, tuple)
        return msgpack.encode(primary_keys[space_id]:extract_key(tuple))
    end
    for _, row in ipairs(held) do
        by_key[row.space.id][name_of(row.space.id, row.tuple)] = row
        breathe()
    end
    return function(row)
        local parents = {}
        for key, find in pairs(finders[row.space.id]) do
            local tuple = find(row.tuple)
            parents[#parents + 1] = tuple and by_key[key.parent][name_of(key.parent, tuple)]
        end
        return parents
    end
end

---Gives a depth to the row and to all that it refers to. A chain may be as long as the bucket, so
---this does not recurse.
---@param first vshard.HeldRow
---@param parents_of fun(row: vshard.HeldRow): vshard.HeldRow[]
local function measure(first, parents_of)
    local path, waiting = { first }, { parents_of(first) }
    first.depth = 1
    while path[1] do
        local row, parents = path[#path], waiting[#path]
        local parent = parents[#parents]
        if not parent then
            path[#path], waiting[#waiting] = nil, nil
        elseif parent.depth then
            row.depth, parents[#parents] = math.max(row.depth, parent.depth + 1), nil
        else
            parent.depth = 1
            table.insert(path, parent)
            table.insert(waiting, parents_of(parent))
        end
        breathe()
    end
end

---Puts each row after those that it refers to, and otherwise keeps their order, so that chunks
---stay long. Rows that refer to each other in a circle have no such order: Tarantool will refuse
---one of them. May yield.
---@param group vshard.SpaceGroup
---@param held vshard.HeldRow[]
---@return vshard.HeldRow[]
function foreign_keys.sort(group, held)
    local parents_of, levels, deepest, sorted = link(group, held), {}, 0, {}
    for _, row in ipairs(held) do
        if not row.depth then
            measure(row, parents_of)
        end
        levels[row.depth], deepest = levels[row.depth] or {}, math.max(deepest, row.depth)
        table.insert(levels[row.depth], row)
        breathe()
    end
    for depth = 1, deepest do
        for _, row in ipairs(levels[depth] or {}) do
            sorted[#sorted + 1] = row
            breathe()
        end
    end
    return sorted
end

return foreign_keys
