-- Writes to another bucket on the storage itself, at a steady rate. They fill the log that a move
-- reads. A third are inserts, a third updates and a third deletes.

local clock = require('clock')
local fiber = require('fiber')

local churn = {}

-- Far from the ids of the loaded and the routed rows.
local FIRST_ID = 1e9
-- Each row lives for this many later ones.
local LIVING_ROWS = 1000
local TRANSACTION_ROWS, WRITES_PER_ROW = 10, 3

local running, began, written = false, 0, 0

---@param bucket_id integer
---@param first integer
local function write_some(bucket_id, first)
    local space = box.space.kv
    for id = first, first + TRANSACTION_ROWS - 1 do
        space:insert({ id, bucket_id, 'new' })
        space:update(id, { { '=', 3, 'changed' } })
        space:delete(id - LIVING_ROWS)
    end
end

---@param bucket_id integer
---@param rate number writes a second
function churn.start(bucket_id, rate)
    running, began, written = true, clock.monotonic(), 0
    fiber.create(function()
        local id = FIRST_ID
        while running do
            while id - FIRST_ID < (clock.monotonic() - began) * rate / WRITES_PER_ROW do
                fiber.create(function(first)
                    box.atomic(write_some, bucket_id, first)
                    written = written + TRANSACTION_ROWS * WRITES_PER_ROW
                end, id)
                id = id + TRANSACTION_ROWS
            end
            fiber.sleep(0.001)
        end
    end)
end

---@return number rate the writes a second that committed
function churn.stop()
    running = false
    return written / (clock.monotonic() - began)
end

return churn
