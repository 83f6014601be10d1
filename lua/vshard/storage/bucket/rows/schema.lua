-- The sharded spaces, as they are now. Nothing here yields.

local foreign_keys = require('vshard.storage.bucket.rows.foreign_keys')
local shard_index = require('vshard.storage.bucket.rows.shard_index')

local has_registry, registry = pcall(require, 'trigger')

local schema = {}

---@class vshard.SpaceOrder
---@field groups vshard.SpaceGroup[]
---@field spaces any[]
---@field members table<any, true>
---@field mark integer
---@field user integer A user sees the foreign keys only of the spaces that it may use.

---@type vshard.SpaceOrder?
local last_order

---@param spaces any[]
---@return vshard.SpaceOrder
local function put_in_order(spaces)
    table.sort(spaces, function(a, b)
        return a.id < b.id
    end)
    local groups, ordered, members = foreign_keys.group(spaces), {}, {}
    for _, group in ipairs(groups) do
        for _, space in ipairs(group) do
            ordered[#ordered + 1], members[space] = space, true
        end
    end
    local mark, user = schema.mark(), box.session.euid()
    return { groups = groups, spaces = ordered, members = members, mark = mark, user = user }
end

---A move asks for this at every step, so the order is kept. The spaces themselves are looked for
---each time: the mark misses an index whose build began before it was first read.
---@return vshard.SpaceOrder
local function order()
    local spaces, kept = {}, last_order
    for key, space in pairs(box.space) do
        if type(key) == 'number' and shard_index.find(space) then
            spaces[#spaces + 1] = space
            kept = kept and kept.members[space] and kept
        end
    end
    local mark, user = schema.mark(), box.session.euid()
    if not (kept and #kept.spaces == #spaces and kept.mark == mark and kept.user == user) then
        kept = put_in_order(spaces)
        last_order = kept
    end
    return kept
end

---@return vshard.SpaceGroup[] groups In an order fit for inserting. They must not be changed.
function schema.groups()
    return order().groups
end

---@return any[] spaces In the same order. Those whose shard index has a flaw are among them.
function schema.spaces()
    return order().spaces
end

---Has `describe` run again only when the sharded spaces have changed.
---@generic T
---@param describe fun(spaces: any[]): T
---@return fun(): T
function schema.remember(describe)
    local described, description
    return function()
        local spaces = schema.spaces()
        if spaces ~= described then
            described, description = spaces, describe(spaces)
        end
        return description
    end
end

---@return any[] spaces Those whose rows can be found by their bucket.
function schema.usable_spaces()
    local spaces = {}
    for _, space in ipairs(schema.spaces()) do
        spaces[#spaces + 1] = not shard_index.flaw(shard_index.find(space)) and space or nil
    end
    return spaces
end

---Raises an error unless there is such a space, and its rows can be moved.
---@param name string|integer
---@return any space
function schema.space(name)
    local space = box.space[name] or box.error(box.error.NO_SUCH_SPACE, tostring(name))
    shard_index.get(space)
    return space
end

---Whether a write to the space may do more, or less, than it says.
---@param space any
---@return boolean
function schema.has_triggers(space)
    for _, event in ipairs({ 'before_replace', 'on_replace' }) do
        -- Tarantool 3 keeps the triggers that were set by the space's name apart.
        local by_name = ('box.space.%s.%s'):format(space.name, event)
        if space[event](space)[1] or has_registry and next(registry.info(by_name)) then
            return true
        end
    end
    return false
end

local alterations = require('vshard.reload').keep('storage.alterations', { count = 0, all = 0 })

---A trigger on the system spaces whose rows begin with the id of the space that they describe.
---@param old any
---@param new any
function alterations.note(old, new)
    local id = (new or old)[1]
    local function is_sharded()
        return box.space[id] ~= nil and shard_index.find(box.space[id]) ~= nil
    end
    local was_sharded = is_sharded()
    local function count()
        alterations.count = alterations.count + ((was_sharded or is_sharded()) and 1 or 0)
        alterations.all = alterations.all + 1
    end
    -- The change takes effect at some moment between this statement and its commit.
    count()
    box.on_commit(count)
    box.on_rollback(count)
end

local function follow_alterations()
    if not alterations.are_followed then
        alterations.are_followed = true
        for _, name in ipairs({ '_space', '_index', '_truncate' }) do
            box.space[name]:on_replace(function(...)
                return alterations.note(...)
            end)
        end
    end
end

---@return integer mark Changes when a sharded space is created, altered, truncated or dropped.
function schema.mark()
    follow_alterations()
    return alterations.count
end

---@return integer mark Changes when any space is.
function schema.mark_of_all()
    follow_alterations()
    return alterations.all
end

return schema
