-- What holds buckets up on this master, for its own alerts and for the cluster's status. A problem
-- that only repeats the obstacle in the schema is left out.

local gc = require('vshard.storage.gc')
local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')

---@param blocker? string Why transfers have failed lately.
---@return { obstacle: string?, blocker: string?, collector: string? }
return function(blocker)
    local obstacle = state.is_master and rows.obstacle() or nil
    local function unless_repeated(problem)
        return not (problem and obstacle and problem:find(obstacle, 1, true)) and problem or nil
    end
    return {
        obstacle = obstacle,
        blocker = unless_repeated(blocker),
        collector = unless_repeated(gc:lasting_problem()),
    }
end
