-- Calls with a large argument, where copying bytes is most of the work.

local calls = require('benches.lib.calls')

---@param settings bench.Settings
---@return bench.Scenario
return function(settings)
    local kilobytes = settings.scaled(100)
    return calls.scenario(settings, {
        title = ('callrw with %d KB, 10 fibers'):format(kilobytes),
        fibers = 10,
        bytes = kilobytes * 1000,
        metrics = { calls.rate(1) },
    })
end
