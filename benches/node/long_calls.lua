-- Calls that yield between two writes, made through the router one after another by some fibers.

local fiber = require('fiber')

local long_calls = {}

-- Apart from the ids that `writer` uses.
local FIRST_ID = 1e9

local callers, running, failed = {}, false, 0

---@param count integer of fibers
---@param seconds number between a call's two writes
function long_calls.start(count, seconds)
    running, failed = true, 0
    for i = 1, count do
        callers[i] = fiber.new(function()
            -- Spread out, so that at any moment one of the calls has only just begun.
            fiber.sleep(seconds * i / count)
            while running do
                local args = { { FIRST_ID + i, i }, seconds }
                local ok = vshard.router.callrw(i, 'app.write_twice', args, { timeout = 10 })
                failed = failed + (ok and 0 or 1)
            end
        end)
        callers[i]:set_joinable(true)
    end
end

---@return integer failed
function long_calls.stop()
    running = false
    for _, caller in ipairs(callers) do
        assert(caller:join())
    end
    return failed
end

return long_calls
