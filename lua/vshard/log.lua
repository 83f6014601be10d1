-- The module's log. Arguments are escaped, so no name or message can forge a line, and a line
-- that keeps coming about one subject is rationed.

local host = require('vshard.host')
local native = require('vshard.native')

local WINDOW = 30
local LINES_PER_WINDOW = 10

---@type table<string, integer>
local counts = {}
local window_end = 0

---@param level 'info'|'warn'|'error'
---@return fun(format: string, ...: any) write The first argument names the subject.
local function writer(level)
    return function(format, ...)
        local args = { ... }
        for i = 1, select('#', ...) do
            args[i] = native.printable(tostring(args[i]))
        end
        if host.clock() > window_end then
            counts, window_end = {}, host.clock() + WINDOW
        end
        local key = format .. (args[1] or '')
        counts[key] = (counts[key] or 0) + 1
        if counts[key] <= LINES_PER_WINDOW then
            local note = counts[key] == LINES_PER_WINDOW and ' (more like this are left out)' or ''
            host.log(level, 'vshard: ' .. format:format(host.unpack(args)) .. note)
        end
    end
end

return { info = writer('info'), warn = writer('warn'), error = writer('error') }
