-- Has src/storage/stop run when Tarantool is told to exit.

local declarative = require('vshard.declarative')
local driver = require('vshard.driver')
local log = require('vshard.log')
local parallel = require('vshard.parallel')
local state = require('vshard.storage.state')

local EVENT = 'box.ctl.on_shutdown'

local shutdown = require('vshard.reload').keep('storage.shutdown', {})

---Tarantool starts all its shutdown triggers at once, the newest first. One that was set before
---ours stops the roles of a cluster config, whose functions are still being called. So the triggers
---that have yet to start are taken off.
---@return function[] triggers
local function postpone_others()
    local postponed, is_later = {}, false
    if declarative.cluster_config() then
        local registry = require('trigger')
        for _, entry in ipairs(registry.info(EVENT)[EVENT]) do
            if is_later then
                registry.del(EVENT, entry[1])
                table.insert(postponed, entry[2])
            end
            is_later = is_later or entry[2] == shutdown.trigger
        end
    end
    return postponed
end

---@param job function
local function attempt(job)
    local ok, err = pcall(job)
    if not ok then
        log.error('a step of the shutdown failed: %s', err)
    end
end

function shutdown.run()
    local postponed = postpone_others()
    attempt(function()
        driver.finish(state.core:stop())
    end)
    parallel(postponed, attempt)
end

---Called once the storage takes calls.
function shutdown.watch()
    function shutdown.trigger()
        shutdown.run()
    end
    box.ctl.on_shutdown(shutdown.trigger)
end

return shutdown
