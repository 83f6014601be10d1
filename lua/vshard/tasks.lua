-- Background fibers that must not stay dead. One that dies is started again, and that is an alert.

local host = require('vshard.host')
local log = require('vshard.log')

local ALERT_TIME = 3600

---@type { text: string?, at: number }
local last_crash = require('vshard.reload').keep('tasks', { at = 0 })

local tasks = {}

---@param text string
function tasks.note_crash(text)
    last_crash.text, last_crash.at = text, host.clock()
    log.error('a background task failed and was restarted: %s', text)
end

---What went wrong in a background task of this process lately, if anything did.
---@return string?
function tasks.recent_crash()
    return host.clock() < last_crash.at + ALERT_TIME and last_crash.text or nil
end

---Runs `job` in a new fiber, and `restart` if it raises an error or is cancelled. Tarantool 3
---cancels every fiber at exit, and starts no more: `restart` then fails, which is the end.
---@param name string
---@param job fun()
---@param restart fun()
---@return any fiber
function tasks.spawn(name, job, restart)
    return host.spawn(name, function()
        local ok, err = pcall(job)
        if not ok and pcall(restart) then
            tasks.note_crash(('%s: %s'):format(name, tostring(err)))
        end
    end)
end

return tasks
