-- What holds buckets up on this master, for its own alerts and for the cluster's status. A problem
-- that only repeats the obstacle in the schema is left out.

local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')

---@param condition table See src/storage/condition.rs.
---@return { obstacle: string?, blocker: string?, collector: string? }
return function(condition)
    local obstacle = state.is_master and rows.obstacle() or nil
    local function unless_repeated(problem)
        return not (problem and obstacle and problem:find(obstacle, 1, true)) and problem or nil
    end
    return {
        obstacle = obstacle,
        blocker = unless_repeated(condition.blocker),
        collector = unless_repeated(condition.collector_problem),
    }
end
