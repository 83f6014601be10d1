-- The transactions that store and delete a bucket's rows.

local atomic = require('vshard.storage.bucket.atomic')
local breathe = require('vshard.storage.bucket.breathe')
local buckets = require('vshard.storage.bucket.records')
local clock = require('clock')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local fiber = require('fiber')
local keys = require('vshard.storage.bucket.rows.keys')
local msgpack = require('msgpack')
local native = require('vshard.native')
local new_triggers = require('vshard.host.private').new_triggers
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local slices = require('vshard.storage.bucket.rows.slices')

-- A rejected row is shown in the error unless it is larger than this.
local SHOWN_BYTES = 4096

local REASONS = {
    dropped = 'a trigger dropped it',
    changed = 'a trigger or a field default changed it',
}

local kept = require('vshard.reload').keep('storage.rows', {
    on_bucket_event = new_triggers('on_bucket_event'),
    open_on_vinyl = 0,
})

---@type table<integer, true> The ids of the fibers that are inside `transact`.
local writers = require('vshard.reload').keep('storage.rows.writers', {})

local write = { on_bucket_event = kept.on_bucket_event }

---How many of these transactions are open on vinyl.
---@return integer
function write.count_open_on_vinyl()
    return kept.open_on_vinyl
end

---Whether the running fiber is in one of these transactions.
---@return boolean
function write.is_running()
    return writers[fiber.id()] == true
end

---Runs `job` in a transaction that begins with the user's triggers. Unless the bucket is served
---here, readers of the log are told that its writes are not the application's.
---@param event string
---@param space any
---@param id integer
---@param job fun(): integer, string Returns how many rows it wrote, and those rows or, if it
---deleted them, their keys.
---@return integer count
function write.transact(event, space, id, job)
    local is_own, ticket = buckets.look_up_access(id) == buckets.NO_ACCESS, nil
    local share = space.engine == 'vinyl' and 1 or 0
    kept.open_on_vinyl = kept.open_on_vinyl + share
    writers[fiber.id()] = true
    local ok, result = pcall(atomic, function()
        local began = clock.thread()
        write.on_bucket_event:run(event, id, { spaces = { space.name } })
        local count, bytes = job()
        slices.note(event, space, count, clock.thread() - began)
        if is_own and count > 0 then
            local has_triggers = schema.has_triggers(space) or write.on_bucket_event()[1] ~= nil
            local is_delete = event == consts.BUCKET_EVENT.GC
            ticket = native.announce_write(space.id, is_delete, has_triggers, bytes)
        end
        return count
    end)
    writers[fiber.id()] = nil
    kept.open_on_vinyl = kept.open_on_vinyl - share
    if ticket then
        native.end_write(ticket, box.info.signature)
    end
    if not ok then
        error(result, 0)
    end
    -- The commit does not yield in a temporary space.
    breathe(result)
    return result
end

---@param id integer
---@param space any
---@param row string
---@param reason any
local function reject(id, space, row, reason)
    local is_shown, shown = pcall(msgpack.decode, #row <= SHOWN_BYTES and row)
    shown = is_shown and shown or nil
    error(errors.new('BUCKET_RECV_DATA_ERROR', id, space.name, shown, errors.make(reason)), 0)
end

---@param space any
---@param id integer
---@param bytes string
---@param replaceable integer[]
---@return integer count
local function put_rows(space, id, bytes, replaceable)
    local total, offset, rivals_of = 0, 0, nil
    while true do
        local count, fate, row, after = scan.must(native.rows.insert(space.id, bytes, offset))
        total, offset = total + count, after
        if not fate then
            return total
        end
        local cause = REASONS[fate] or box.error.last() --[[@as any]]
        if replaceable[1] and fate == 'refused' and cause.code == box.error.TUPLE_FOUND then
            rivals_of = rivals_of or keys.rivalry(space, replaceable)
            local has_namesake, rivals = rivals_of(row)
            if has_namesake or rivals ~= '' then
                scan.must(native.rows.delete_rows(space.id, rivals))
                fate = select(2, scan.must(native.rows.replace(space.id, row)))
                cause = REASONS[fate] or box.error.last()
            end
        end
        if fate then
            reject(id, space, row, cause)
        end
        total = total + 1
    end
end

---Stores a chunk exactly as it is given, in one transaction, or raises an error and stores nothing.
---@param space_name string|integer
---@param id integer
---@param bytes string
---@param replaceable integer[] A row of these buckets gives way to one that shares a unique key.
---@return integer count
function write.store(space_name, id, bytes, replaceable)
    local space = schema.space(space_name)
    scan.pay_for(bytes)
    return write.transact(consts.BUCKET_EVENT.RECV, space, id, function()
        local count = put_rows(space, id, bytes, replaceable)
        local misplaced = count > 0 and keys.find_misplaced(space, id, bytes, count)
        if misplaced then
            reject(id, space, misplaced, 'the shard index here puts it in another bucket')
        end
        return count, bytes
    end)
end

---Deletes the buckets' rows that have those keys, in one transaction for each bucket.
---@param index { space: string, name: string? }
---@param ids integer[]
---@param bytes string
---@return integer count
function write.delete(index, ids, bytes)
    local space, by_bucket, total = schema.space(index.space), {}, 0
    local found = keys.find(space, index.name, ids, bytes, math.huge)
    for _, row in ipairs(found) do
        by_bucket[row.bucket] = by_bucket[row.bucket] or {}
        table.insert(by_bucket[row.bucket], row)
    end
    for id, rows in pairs(by_bucket) do
        total = total
            + write.transact(consts.BUCKET_EVENT.GC, space, id, function()
                local doomed = keys.refresh(space, id, keys.rows_of(rows))
                local count, deleted = scan.must(native.rows.delete_rows(space.id, doomed))
                local left = schema.has_triggers(space) and keys.refresh(space, id, doomed) or ''
                if left ~= '' then
                    reject(id, space, left, 'a trigger kept it from being deleted')
                end
                return count, deleted
            end)
    end
    return total
end

return write
