-- Keeps a long loop from holding up other fibers, and from running out of its fiber's slice.

local clock = require('clock')
local fiber = require('fiber')

-- The clock is read once in this many rows or buckets.
local STRIDE = 1000
-- Seconds for which a turn of the event loop may last before a loop makes way.
local LONGEST_TURN = 0.001

local work = 0

---May yield, though never in a transaction, which that could abort.
---@param count? integer Rows or buckets dealt with since the last call; one by default.
return function(count)
    work = work + math.max(count or 1, 1)
    if work >= STRIDE then
        work = 0
        -- The fibers' clock stands still during a turn.
        if clock.monotonic() - fiber.clock() > LONGEST_TURN and not box.is_in_txn() then
            fiber.sleep(0)
        end
    end
end
