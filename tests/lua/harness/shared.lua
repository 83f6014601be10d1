-- A fixture that the tests of one suite share: `local cluster = shared(build)`, then `cluster()`
-- in each test. It is built on first use, and what it defers runs when the suite ends.

local t = require('harness.test')

return function(build)
    local cleanups, outcome, any_failed = {}, nil, false
    box.ctl.on_shutdown(function()
        for i = #cleanups, 1, -1 do
            cleanups[i](any_failed)
        end
        io.stdout:flush()
    end)
    return function()
        t.defer(function(failed)
            any_failed = any_failed or failed
        end)
        if outcome == nil then
            local defer = t.defer
            t.defer = function(cleanup)
                table.insert(cleanups, cleanup)
            end
            outcome = { pcall(build) }
            t.defer = defer
        end
        if not outcome[1] then
            error(outcome[2], 0)
        end
        return unpack(outcome, 2)
    end
end
