-- Sizes the transactions that store and delete a bucket's rows by the time that they take, since
-- each holds the thread from its first row to its last. Vinyl yields by itself, and is not timed.

local clock = require('clock')
local fiber = require('fiber')
local scan = require('vshard.storage.bucket.rows.scan')

-- Shorter ones spend much of their time on the commit, here and on the replicas.
local SECONDS = 0.0015
local FEWEST_ROWS, FIRST_ROWS = 50, 250
-- The weight of the last transaction in the estimate.
local WEIGHT = 0.25

---@type table<string, table<integer, number>> By event and space id, the seconds for one row.
local costs = {}
-- The turn of the event loop in which rows were last stored, and until when more may follow in it.
local turn, turn_end = nil, 0

local slices = {}

---@param event string
---@param space any
---@return integer
function slices.rows(event, space)
    local cost = (costs[event] or {})[space.id]
    if space.engine == 'vinyl' then
        return scan.CHUNK_ROWS
    elseif not cost then
        return FIRST_ROWS
    end
    return math.max(math.min(math.floor(SECONDS / cost), scan.CHUNK_ROWS), FEWEST_ROWS)
end

---@param event string
---@param space any
---@param count integer
---@param seconds number Of the processor's time.
function slices.note(event, space, count, seconds)
    -- A few rows say more about a transaction's own cost than about theirs.
    if count >= FEWEST_ROWS / 2 then
        costs[event] = costs[event] or {}
        local cost = costs[event][space.id] or seconds / count
        costs[event][space.id] = cost + (seconds / count - cost) * WEIGHT
    end
end

---Several chunks arrive together, and would otherwise all be stored before the next call is read.
function slices.make_way()
    while turn == fiber.clock() and clock.monotonic() > turn_end do
        fiber.sleep(0)
    end
    if turn ~= fiber.clock() then
        turn, turn_end = fiber.clock(), clock.monotonic() + SECONDS / 2
    end
end

return slices
