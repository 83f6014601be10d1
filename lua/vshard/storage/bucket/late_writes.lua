-- The file of late writes, beside Tarantool's log. It is a sequence of MessagePack arrays
-- `[time, bucket id, space, is_deleted, count]`, each followed by a string that holds its rows.
-- Removing the file ends the alert.

local clock = require('clock')
local fiber = require('fiber')
local fio = require('fio')
local log = require('vshard.log')
local msgpack = require('msgpack')
local native = require('vshard.native')

local NAME = 'vshard_late_writes.msgpack'

---@class vshard.LateRows
---@field space string
---@field bucket integer
---@field count integer
---@field rows string
---@field is_deleted boolean

local tally = require('vshard.reload').keep('storage.late_writes', {
    -- The file's size when its rows were last counted, and the bytes of its whole records.
    size = 0,
    whole = 0,
    saved = 0,
    unsaved = 0,
    is_saving = false,
})

local late_writes = {}

---@return string
local function path()
    return fio.abspath(fio.pathjoin(box.cfg.wal_dir, NAME))
end

---Does not yield. A record that a crash cut short ends the file.
---@param visit fun(head: any[], rows: string)
---@return integer whole The bytes of the whole records.
local function each_record(visit)
    local file = io.open(path(), 'rb')
    local bytes, position = file and file:read('*a') or '', 1
    if file then
        file:close()
    end
    while position <= #bytes do
        local has_head, head, after = pcall(msgpack.decode, bytes, position)
        local has_rows, rows, last = pcall(msgpack.decode, bytes, after)
        if not (has_head and has_rows and type(head) == 'table' and type(rows) == 'string') then
            break
        end
        visit(head, rows)
        position = last
    end
    return position - 1
end

---Follows a restart, and an operator who has taken the file away.
local function recount()
    local file = io.open(path(), 'rb')
    local size = file and file:seek('end') or 0
    if file then
        file:close()
    end
    if size ~= tally.size and not tally.is_saving then
        tally.size, tally.saved, tally.unsaved = size, 0, 0
        tally.whole = each_record(function(head)
            tally.saved = tally.saved + head[5]
        end)
    end
end

---@param bytes string
local function append(bytes)
    local file, err = fio.open(path(), { 'O_WRONLY', 'O_CREAT' }, tonumber('600', 8))
    if file then
        local is_written
        is_written, err = file:pwrite(bytes, tally.whole)
        if is_written then
            is_written, err = file:truncate(tally.whole + #bytes)
        end
        if is_written then
            err = select(2, file:fsync())
        end
        file:close()
    end
    if err then
        error(('late writes cannot be saved in %s: %s'):format(path(), tostring(err)), 0)
    end
end

---Yields.
---@param all vshard.LateRows[]
function late_writes.save(all)
    while tally.is_saving do
        fiber.sleep(0.001)
    end
    recount()
    local records, size, saved, unsaved = {}, tally.whole, 0, 0
    for _, late in ipairs(all) do
        local head = { clock.time(), late.bucket, late.space, late.is_deleted, late.count }
        local record = msgpack.encode(head) .. msgpack.encode(late.rows)
        if size + #record <= native.LATE_WRITE_BYTES then
            table.insert(records, record)
            size, saved = size + #record, saved + late.count
        else
            unsaved = unsaved + late.count
        end
    end
    tally.is_saving = true
    local ok, err = pcall(append, table.concat(records))
    tally.is_saving = false
    if not ok then
        error(err, 0)
    end
    tally.size, tally.whole = size, size
    tally.saved, tally.unsaved = tally.saved + saved, tally.unsaved + unsaved
    local text = 'space %s was written to after bucket %s had left: '
        .. '%s rows are saved in %s, and %s did not fit'
    log.warn(text, all[1].space, all[1].bucket, saved, path(), unsaved)
end

---@return { saved: integer, unsaved: integer, path: string }? summary Nil if there are none.
function late_writes.summary()
    recount()
    if tally.saved + tally.unsaved > 0 then
        return { saved = tally.saved, unsaved = tally.unsaved, path = path() }
    end
end

---@return { bucket_id: integer, space: string, row: any, is_deleted: boolean, time: number }[]
function late_writes.list()
    local list = {}
    each_record(function(head, rows)
        local offset = 0
        for _ = 1, head[5] do
            local tuple
            offset, tuple = assert(native.rows.tuple(rows, offset))
            list[#list + 1] = {
                time = head[1],
                bucket_id = head[2],
                space = head[3],
                is_deleted = head[4],
                row = tuple,
            }
        end
    end)
    return list
end

return late_writes
