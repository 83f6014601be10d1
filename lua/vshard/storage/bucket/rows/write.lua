-- The transactions that store and delete a bucket's rows.

local atomic = require('vshard.storage.bucket.atomic')
local breathe = require('vshard.storage.bucket.breathe')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local fiber = require('fiber')
local msgpack = require('msgpack')
local native = require('vshard.native').rows
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local shard_index = require('vshard.storage.bucket.rows.shard_index')
local trigger = require('internal.trigger')

-- A rejected row is shown in the error unless it is larger than this.
local SHOWN_BYTES = 4096

local REASONS = {
    dropped = 'a trigger dropped it',
    changed = 'a trigger or a field default changed it',
}

local write = {}

write.on_bucket_event = require('vshard.reload').keep('storage.rows', {
    on_bucket_event = trigger.new('on_bucket_event'),
}).on_bucket_event

---Runs `job` in a transaction that begins with the user's triggers.
---@param event string
---@param space any
---@param id integer
---@param job fun(): integer Returns how many rows it wrote.
---@return integer count
function write.transact(event, space, id, job)
    local result = atomic(function()
        write.on_bucket_event:run(event, id, { spaces = { space.name } })
        return job()
    end)
    -- The commit does not yield in a temporary space.
    breathe(result)
    return result
end

---@param id integer
---@param space any
---@param row string
---@param reason any
local function reject(id, space, row, reason)
    local shown = #row <= SHOWN_BYTES and msgpack.decode(row) or nil
    error(errors.new('BUCKET_RECV_DATA_ERROR', id, space.name, shown, errors.make(reason)), 0)
end

---@param space any
---@param id integer
---@param bytes string
---@return integer count
local function insert_rows(space, id, bytes)
    local count, fate, row = scan.must(native.insert(space.id, bytes))
    if fate then
        reject(id, space, row, REASONS[fate] or box.error.last())
    end
    return count
end

---A trigger on one space can alter rows that have arrived before, in any space. Watches for that.
---@param space any
---@param id integer
---@param job fun(): integer
---@param doomed table<string, true> The rows of the space that `job` is to delete.
---@return integer count
local function run_watched(space, id, job, doomed)
    local own_fiber, watchers, altered_space, altered_row = fiber.id(), {}, nil, nil
    local ok, result = pcall(function()
        for _, other in ipairs(schema.spaces()) do
            local key_of = shard_index.extractor(shard_index.get(other))
            watchers[other] = other:on_replace(function(old, new)
                if old and fiber.id() == own_fiber and shard_index.bucket(key_of(old)) == id then
                    local row = msgpack.encode(old)
                    if other == space and doomed[row] and new == nil then
                        doomed[row] = nil
                    elseif row ~= msgpack.encode(new) then
                        altered_space, altered_row = other, row
                    end
                end
            end)
        end
        return job()
    end)
    for other, watcher in pairs(watchers) do
        -- The space may have been dropped meanwhile.
        pcall(other.on_replace, other, nil, watcher)
    end
    if not ok then
        error(result, 0)
    elseif altered_row then
        local reason = ('a trigger on space %s changed or deleted it'):format(space.name)
        reject(id, altered_space, altered_row, reason)
    elseif next(doomed) then
        reject(id, space, next(doomed) or '', 'a trigger kept it from being replaced')
    end
    return result
end

---Stores a chunk exactly as it is given, in one transaction, or raises an error and stores nothing.
---@param space_name string|integer
---@param id integer
---@param bytes string
---@return integer count
function write.insert(space_name, id, bytes)
    local space = schema.space(space_name)
    scan.pay_for(bytes)
    return write.transact(consts.BUCKET_EVENT.RECV, space, id, function()
        if not schema.has_triggers(space) then
            return insert_rows(space, id, bytes)
        end
        return run_watched(space, id, function()
            return insert_rows(space, id, bytes)
        end, {})
    end)
end

---Deletes the rows that `find` gives and no others, in one transaction, or raises an error.
---@param space any
---@param id integer
---@param find fun(): string[]
function write.delete(space, id, find)
    write.transact(consts.BUCKET_EVENT.GC, space, id, function()
        local found, doomed = find(), {}
        local function delete()
            return (scan.must(native.delete_rows(space.id, table.concat(found))))
        end
        if not schema.has_triggers(space) then
            return delete()
        end
        for _, row in ipairs(found) do
            doomed[row] = true
        end
        return run_watched(space, id, delete, doomed)
    end)
end

return write
