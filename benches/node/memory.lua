-- What the kernel says of this process's memory, and the peak of that which is not rows.

local fiber = require('fiber')
local files = require('benches.lib.files')

local memory = {}

local SAMPLE_INTERVAL = 0.02
local RESET_PEAK = '5'

---A figure in bytes from a file such as /proc/meminfo.
---@param path string
---@param field string
---@return number
function memory.read(path, field)
    return tonumber(files.read(path):match(field .. ':%s*(%d+) kB')) * 1024
end

---Resident bytes, once Lua's garbage is gone.
---@return number
function memory.resident()
    collectgarbage()
    collectgarbage()
    return memory.read('/proc/self/status', 'VmRSS')
end

local peak_extra = 0

---Starts to follow how far the peak resident size outgrows the peak size of the rows with their
---indexes. The kernel keeps the first peak, so a spike between two samples is not missed.
function memory.watch()
    local resident = memory.resident()
    files.write('/proc/self/clear_refs', RESET_PEAK)
    local rows = box.slab.info().arena_used
    local peak_rows = rows
    fiber.create(function()
        while true do
            -- Memory freed by deleted rows stays resident, hence their peak and not their size.
            peak_rows = math.max(peak_rows, box.slab.info().arena_used)
            local growth = memory.read('/proc/self/status', 'VmHWM') - resident
            peak_extra = math.max(peak_extra, growth - tonumber(peak_rows - rows))
            fiber.sleep(SAMPLE_INTERVAL)
        end
    end)
end

---@return number bytes
function memory.peak_extra()
    return peak_extra
end

return memory
