-- Runs one job for many items at once, so that a dead peer delays no other.

local host = require('vshard.host')

---Returns each job's first two results by its item's key, once all have ended. A job that
---raises an error has returned `nil, err`.
---@param items table
---@param job fun(item: any, key: any): any, any
---@return table results, table failures
return function(items, job)
    local results, failures, running, done = {}, {}, 0, host.cond()
    for key, item in pairs(items) do
        running = running + 1
        host.spawn('vshard.request', function()
            local ok, result, err = pcall(job, item, key)
            if ok then
                results[key], failures[key] = result, err
            else
                failures[key] = result
            end
            running = running - 1
            done:signal()
        end)
    end
    while running > 0 do
        done:wait(host.FOREVER)
    end
    return results, failures
end
