-- A plain copy of rows from one instance to another: stored MessagePack in pipelined batches,
-- one transaction for each, with no bucket states, no checks and no deletion.

local ffi = require('ffi')
local net_box = require('net.box')
local stored = require('benches.node.stored')

local copy = {}

local BATCH_ROWS = 1000
local BATCHES_IN_FLIGHT = 2

---Makes this instance ready to receive.
function copy.listen()
    local space = box.space.kv.id
    function app.copy(bytes, sizes)
        local at = ffi.cast('const char *', bytes)
        box.begin()
        for _, size in ipairs(sizes) do
            stored.insert(space, at, size)
            at = at + size
        end
        box.commit()
    end
end

---Sends every row of this instance, bucket after bucket.
---@param uri string
function copy.send(uri)
    local connection = net_box.connect(uri)
    local futures, batch, sizes = {}, {}, {}
    local function flush(keep_in_flight)
        local args = { table.concat(batch), sizes }
        table.insert(futures, connection:call('app.copy', args, { is_async = true }))
        batch, sizes = {}, {}
        while #futures > keep_in_flight do
            assert(table.remove(futures, 1):wait_result(60))
        end
    end
    for row in stored.rows(box.space.kv.index.bucket_id) do
        local count = #batch + 1
        batch[count], sizes[count] = row, #row
        if count == BATCH_ROWS then
            flush(BATCHES_IN_FLIGHT - 1)
        end
    end
    flush(0)
    connection:close()
end

return copy
