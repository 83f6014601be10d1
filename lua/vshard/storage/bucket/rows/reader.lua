-- Reads buckets in chunks, in an order that foreign keys allow. Most spaces are read as the chunks
-- are asked for. Rows that must be put in order, or read at one go, are held in memory.

local breathe = require('vshard.storage.bucket.breathe')
local foreign_keys = require('vshard.storage.bucket.rows.foreign_keys')
local msgpack = require('msgpack')
local native = require('vshard.native').rows
local scan = require('vshard.storage.bucket.rows.scan')
local shard_index = require('vshard.storage.bucket.rows.shard_index')

-- So many reads that find nothing share one wait for the commits.
local MOST_EMPTY_READS = 200

---@class vshard.Chunk
---@field space string
---@field bucket integer
---@field count integer
---@field bytes string The rows, one after another.
---@field must_follow? boolean All earlier chunks must be stored before this one is sent.
---@field may_be_stale? boolean Vinyl's iterator turns to an old view once its rows are written to.

---Gives a space, a bucket, a count of at most so many rows, and their bytes.
---@alias vshard.ChunkSource fun(most: integer): any?, integer?, integer?, string?

---@class vshard.RowReader
---@field private parts { group: vshard.SpaceGroup, ids: integer[] }[]
---@field private position integer
---@field private is_backwards? boolean
---@field private source? vshard.ChunkSource Of the part at `position`.
---@field private cursor? integer
---@field private is_closed? boolean
local Reader = {}
Reader.__index = Reader

---@param groups vshard.SpaceGroup[]
---@param ids integer[]
---@param is_backwards? boolean Within a group, rows come in an order fit for deleting.
---@return vshard.RowReader
function Reader.new(groups, ids, is_backwards)
    local parts = {}
    for _, group in ipairs(groups) do
        if group.is_circular then
            table.insert(parts, { group = group, ids = ids })
        else
            for _, id in ipairs(ids) do
                table.insert(parts, { group = group, ids = { id } })
            end
        end
    end
    return setmetatable({ parts = parts, position = 1, is_backwards = is_backwards }, Reader)
end

---@private
---@param space any
---@param id integer
---@return vshard.ChunkSource
function Reader:stream(space, id)
    local space_id, index_id, key = scan.range(space, id)
    local cursor, is_over = key and scan.must(native.open(space_id, index_id, key)), not key
    self.cursor = cursor
    return function(most)
        if is_over then
            return nil
        end
        local bytes, count = scan.must(native.read(cursor, most, scan.CHUNK_BYTES))
        is_over = count < most and #bytes < scan.CHUNK_BYTES
        return count > 0 and space or nil, id, count, bytes
    end
end

---@private
---@param group vshard.SpaceGroup
---@param ids integer[]
---@param await_commits fun()
---@return vshard.ChunkSource
function Reader:hold(group, ids, await_commits)
    local held = {}
    for _, space in ipairs(group) do
        for _, id in ipairs(ids) do
            local tuples = scan.tuples(space, id)
            await_commits()
            for _, tuple in ipairs(tuples) do
                held[#held + 1] = { space = space, bucket = id, tuple = tuple }
                breathe()
            end
        end
    end
    held = group.is_circular and foreign_keys.sort(group, held) or held
    local position, step = self.is_backwards and #held or 1, self.is_backwards and -1 or 1
    return function(most)
        local first, encoded, size = held[position], {}, 0
        while #encoded < most and size < scan.CHUNK_BYTES do
            local row = held[position]
            if not row or row.space ~= first.space or row.bucket ~= first.bucket then
                break
            end
            table.insert(encoded, msgpack.encode(row.tuple))
            position, size = position + step, size + #encoded[#encoded]
        end
        if first then
            return first.space, first.bucket, #encoded, table.concat(encoded)
        end
    end
end

---@private
function Reader:end_part()
    if self.cursor then
        native.close(self.cursor)
    end
    self.source, self.cursor = nil, nil
end

---May yield.
---@param await_commits? fun() Memtx hides a row as soon as its deletion begins, and a failed write
---brings it back unlogged. So this is called after a read that found nothing, before any yield.
---@param most? integer Rows; a whole chunk by default.
---@return vshard.Chunk? chunk Nil at the end.
function Reader:next(await_commits, most)
    local empty_reads = 0
    await_commits = await_commits or function() end
    while true do
        local part = self.parts[self.position]
        local group = part and part.group
        local is_held = group
            and (group.is_circular or not scan.can_pause(shard_index.get(group[1])))
        local is_instant = group and not is_held and group[1].engine == 'memtx'
        if empty_reads >= (is_instant and MOST_EMPTY_READS or 1) then
            empty_reads = 0
            await_commits()
        end
        if self.is_closed then
            error('the reader of rows is closed', 0)
        elseif not part then
            return nil
        end
        if not self.source then
            self.source = is_held and self:hold(group, part.ids, await_commits)
                or self:stream(group[1], part.ids[1])
        end
        -- Before the read, since the caller may yet have to prove that its rows are committed.
        if empty_reads == 0 then
            breathe(scan.CHUNK_ROWS)
        end
        local space, bucket, count, bytes = self.source(most or scan.CHUNK_ROWS)
        empty_reads = empty_reads + (is_instant and count == 0 and 1 or 0)
        if space and bucket and count and bytes then
            scan.pay_for(bytes)
            return {
                space = space.name,
                bucket = bucket,
                count = count,
                bytes = bytes,
                -- Vinyl's transactions overlap, and a trigger could make them conflict.
                must_follow = group.has_keys or space.engine == 'vinyl',
                may_be_stale = space.engine == 'vinyl',
            } --[[@as vshard.Chunk]]
        end
        self:end_part()
        self.position = self.position + 1
    end
end

function Reader:close()
    self.is_closed = true
    self:end_part()
end

return Reader
