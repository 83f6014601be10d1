-- Deletes a bucket's rows, a chunk to a step. A step writes first and reads ahead afterwards, so
-- what its caller has just checked still holds when it writes.

local Reader = require('vshard.storage.bucket.rows.reader')
local breathe = require('vshard.storage.bucket.breathe')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local keys = require('vshard.storage.bucket.rows.keys')
local native = require('vshard.native').rows
local scan = require('vshard.storage.bucket.rows.scan')
local schema = require('vshard.storage.bucket.rows.schema')
local slices = require('vshard.storage.bucket.rows.slices')
local write = require('vshard.storage.bucket.rows.write')

-- Triggers can keep rows or add some. Rows that are still found in this pass are given up on.
local LAST_PASS = 3

---@class vshard.Eraser
---@field private id integer
---@field private passes integer
---@field private groups vshard.SpaceGroup[] Left in this pass; the last is being emptied.
---@field private mark integer Of the schema, when the pass began.
---@field private is_in_doubt boolean This pass may have left rows.
---@field private found_in? string A space in which this pass found rows.
---@field private reader? vshard.RowReader
---@field private chunk? vshard.Chunk What the next step deletes.
---@field private erased? vshard.Chunk What this step has deleted.
local Eraser = {}
Eraser.__index = Eraser

---@param id integer
---@return vshard.Eraser
function Eraser.new(id)
    local self = setmetatable({ id = id, passes = 0 }, Eraser)
    self:begin_pass()
    return self
end

---@private
function Eraser:begin_pass()
    self.passes, self.mark = self.passes + 1, schema.mark()
    self.groups = table.copy(schema.groups()) ---@diagnostic disable-line: undefined-field
    self.is_in_doubt, self.found_in = false, nil
end

---@private
---@param space_name string
---@param cause any
function Eraser:fail(space_name, cause)
    local text = 'space %s keeps rows of bucket %d: %s'
    error(text:format(space_name, self.id, errors.describe(cause)), 0)
end

---@private
---@param space any
---@param delete fun(): integer?, string, string As the native module's functions of that name.
function Eraser:transact(space, delete)
    local erased
    local ok, err = pcall(write.transact, consts.BUCKET_EVENT.GC, space, self.id, function()
        local count, deleted, bytes = scan.must(delete())
        erased = { space = space.name, bucket = self.id, count = count, bytes = bytes }
        return count, deleted
    end)
    if not ok then
        self:fail(space.name, err)
    end
    self.found_in, self.erased = space.name, erased
end

---@param space any
---@param id integer
---@return boolean
local function has_rows(space, id)
    local space_id, index_id, key = scan.range(space, id)
    return scan.count(space_id, index_id, key, 1) > 0
end

---Where a deleted row is simply gone, each step takes the bucket's first rows. In vinyl that would
---walk over the tombstones of all the steps before it. Triggers are slow to look up, so they are
---looked for only where there is a row to delete.
---@param group vshard.SpaceGroup
---@param id integer
---@return boolean
local function is_plain(group, id)
    return not group.is_circular
        and group[1].engine == 'memtx'
        and not (has_rows(group[1], id) and schema.has_triggers(group[1]))
end

---Deletes what was read ahead. A row that has changed since may be another bucket's by now.
---@private
function Eraser:delete_chunk()
    local chunk = self.chunk --[[@as vshard.Chunk]]
    local space = schema.space(chunk.space)
    self:transact(space, function()
        local count, deleted, bytes = scan.must(native.delete_rows(space.id, chunk.bytes))
        if count == chunk.count then
            return count, deleted, bytes
        end
        local changed = keys.refresh(space, self.id, chunk.bytes)
        local more, more_deleted, more_bytes = scan.must(native.delete_rows(space.id, changed))
        return count + more, deleted .. more_deleted, bytes .. more_bytes
    end)
    self.is_in_doubt = self.is_in_doubt or schema.has_triggers(space)
    self.chunk = nil
end

---@private
---@param may_write boolean Nothing has yielded since the step began.
---@return boolean is_done
function Eraser:go_on(may_write)
    while self.groups[1] do
        local group = self.groups[#self.groups]
        local most = slices.rows(consts.BUCKET_EVENT.GC, group[1])
        if self.reader or not is_plain(group, self.id) then
            self.reader = self.reader or Reader.new({ group }, { self.id }, true)
            self.chunk, may_write = self.reader:next(nil, most), false
            if self.chunk then
                return false
            end
            self.reader = nil
        else
            local space_id, index_id, key = scan.range(group[1], self.id)
            while has_rows(group[1], self.id) do
                if not may_write then
                    return false
                end
                self:transact(group[1], function()
                    return native.delete(space_id, index_id, key, most)
                end)
                may_write = false
            end
        end
        table.remove(self.groups)
    end
    -- A change of the schema ends an iterator early.
    if not self.is_in_doubt and self.mark == schema.mark() then
        return true
    elseif self.passes >= LAST_PASS and self.found_in then
        self:fail(self.found_in, 'a trigger keeps them, or something writes them again')
    end
    self:begin_pass()
    return false
end

---Runs one transaction at most.
---@return boolean is_done Nothing is left.
---@return vshard.Chunk? erased
function Eraser:step()
    local may_write = not self.chunk
    self.erased = nil
    if self.mark ~= schema.mark() then
        -- What was read ahead may not fit the spaces any more.
        self:close()
        self.reader, self.chunk, self.passes = nil, nil, self.passes - 1
        self:begin_pass()
    elseif self.chunk then
        self:delete_chunk()
    end
    local is_done = self:go_on(may_write)
    breathe()
    return is_done, self.erased
end

function Eraser:close()
    if self.reader then
        self.reader:close()
    end
end

return Eraser
