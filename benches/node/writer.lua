-- Writes through the router at a steady rate. Each write has a fiber of its own, so one that
-- waits holds up no other and every router is offered the same work.

local clock = require('clock')
local fiber = require('fiber')
local rows = require('benches.node.rows')
local t = require('harness.test')

local writer = {}

---@class bench.Failure
---@field id integer
---@field began number

---@class bench.Writes
---@field last integer the id of the last one
---@field slowest number seconds
---@field failures bench.Failure[]
---@field first_answer table<string, number> when each instance first acknowledged a write
---@field wrong? string an answer that belongs to another write

---@type bench.Writes
local writes
local running, pending = false, 0
---@type number[] Of the writes that have ended since `take_p99`.
local latencies = {}

---@param row table
---@param timeout number
local function write(row, timeout)
    local id, began = row[1], clock.monotonic()
    pending = pending + 1
    local ok, answer = pcall(
        vshard.router.callrw,
        row[2],
        'app.write',
        { row },
        { timeout = timeout }
    )
    local now = clock.monotonic()
    pending = pending - 1
    writes.slowest = math.max(writes.slowest, now - began)
    table.insert(latencies, now - began)
    if not ok or answer == nil then
        table.insert(writes.failures, { id = id, began = began })
    elseif type(answer) ~= 'table' or answer[1] ~= id then
        writes.wrong = t.show(answer)
    else
        writes.first_answer[answer[2]] = writes.first_answer[answer[2]] or now
    end
end

---@param data bench.Data
---@param rate number writes a second
---@param timeout number of each write
function writer.start(data, rate, timeout)
    writes = { last = data.rows, slowest = 0, failures = {}, first_answer = {} }
    running = true
    fiber.create(function()
        local due = clock.monotonic()
        while running do
            while due <= clock.monotonic() do
                writes.last, due = writes.last + 1, due + 1 / rate
                fiber.create(write, rows.make(data, writes.last), timeout)
            end
            fiber.sleep(math.max(due - clock.monotonic(), 0))
        end
    end)
end

---When the instance called `name` first acknowledged a write. Waits for that.
---@param name string
---@return number
function writer.first_answer(name)
    return t.wait('a write on ' .. name, function()
        return writes.first_answer[name]
    end, 60)
end

---The 99th percentile of the writes that have ended since the last call, in milliseconds.
---@return number
function writer.take_p99()
    local taken = latencies
    latencies = {}
    table.sort(taken)
    return (taken[math.ceil(#taken * 0.99)] or 0) * 1e3
end

---Starts no more writes, and waits for those under way.
---@return bench.Writes
function writer.stop()
    running = false
    t.wait('the last writes', function()
        return pending == 0
    end, 300)
    t.eq(writes.wrong, nil, 'a wrong answer')
    return writes
end

return writer
