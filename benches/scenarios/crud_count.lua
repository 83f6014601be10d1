-- Many fibers count a hundred rows of all replicasets through the crud package.

local crud = require('benches.lib.crud')

---@param settings bench.Settings
---@return bench.Scenario?, string?
return function(settings)
    return crud(settings, 'count')
end
