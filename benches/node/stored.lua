-- Inserts and reads rows as MessagePack through Tarantool's C API. A Lua tuple object for each
-- of millions of rows would cost more than the storage engine does. Vinyl yields, which a call
-- through FFI must not, so it gets tuples.

local ffi = require('ffi')
local msgpack = require('msgpack')

ffi.cdef([[
int box_insert(uint32_t space, const char *tuple, const char *end, box_tuple_t **result);
box_iterator_t *box_index_iterator(
    uint32_t space, uint32_t index, int type, const char *key, const char *end);
int box_iterator_next(box_iterator_t *iterator, box_tuple_t **result);
void box_iterator_free(box_iterator_t *iterator);
ssize_t box_tuple_to_buf(box_tuple_t *tuple, char *buffer, size_t size);
]])

local stored = {}

local EMPTY_KEY = '\x90'
local MAX_ROW_SIZE = 4096

---Must be called in a transaction, where memtx does not yield.
---@param space integer
---@param bytes string|ffi.cdata*
---@param size integer
function stored.insert(space, bytes, size)
    if box.space[space].engine == 'vinyl' then
        box.space[space]:insert((msgpack.decode(ffi.string(bytes, size))))
        return
    end
    local start = ffi.cast('const char *', bytes)
    if ffi.C.box_insert(space, start, start + size, nil) ~= 0 then
        box.error()
    end
end

---Iterates over every row of an index, as a string.
---@param index table
---@return fun(): string?
function stored.rows(index)
    if box.space[index.space_id].engine == 'vinyl' then
        local step, param, state = index:pairs()
        return function()
            local row
            state, row = step(param, state)
            return row and msgpack.encode(row)
        end
    end
    local key = ffi.cast('const char *', EMPTY_KEY)
    local iterator = ffi.C.box_index_iterator(index.space_id, index.id, box.index.ALL, key, key + 1)
    assert(iterator ~= nil)
    ffi.gc(iterator, ffi.C.box_iterator_free)
    local tuple, buffer = ffi.new('box_tuple_t *[1]'), ffi.new('char[?]', MAX_ROW_SIZE)
    return function()
        assert(ffi.C.box_iterator_next(iterator, tuple) == 0)
        if tuple[0] == nil then
            return nil
        end
        local size = ffi.C.box_tuple_to_buf(tuple[0], buffer, MAX_ROW_SIZE)
        assert(size > 0, 'a row is too large')
        return ffi.string(buffer, size)
    end
end

return stored
