-- Counts the calls of a run, with their latencies and the CPU time of the whole process.

local clock = require('clock')
local ffi = require('ffi')

-- The histogram has a cell for each microsecond. Slower calls share the last one.
local CELLS = 2 ^ 21

---@class bench.Reading
---@field calls integer
---@field rate number calls a second
---@field cpu number microseconds of all threads for each call
---@field p99 number microseconds

---@class bench.Meter
---@field deadline number
---@field private histogram ffi.cdata*
---@field private started number
---@field private cpu number
local Meter = {}
Meter.__index = Meter

---@param seconds number
---@return bench.Meter
function Meter.start(seconds)
    local histogram = ffi.new('int32_t[?]', CELLS)
    local now = clock.monotonic()
    return setmetatable(
        { histogram = histogram, started = now, deadline = now + seconds, cpu = clock.proc() },
        Meter
    )
end

---@param latency number seconds
function Meter:record(latency)
    local cell = math.min(math.ceil(latency * 1e6), CELLS - 1)
    self.histogram[cell] = self.histogram[cell] + 1
end

---@return bench.Reading
function Meter:stop()
    local elapsed, cpu = clock.monotonic() - self.started, clock.proc() - self.cpu
    local calls = 0
    for cell = 0, CELLS - 1 do
        calls = calls + self.histogram[cell]
    end
    local p99, below = 0, self.histogram[0]
    while below < calls * 0.99 do
        p99 = p99 + 1
        below = below + self.histogram[p99]
    end
    return { calls = calls, rate = calls / elapsed, cpu = cpu * 1e6 / calls, p99 = p99 }
end

return Meter
