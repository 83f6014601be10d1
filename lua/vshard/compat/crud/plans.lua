-- How many rows a select or a loop of crud will take. Its requests do not say, so the router looks
-- at the plan that crud makes just before them.

---@type { new: function?, conditions: table?, most_rows: number? }
local hook = require('vshard.reload').keep('compat.crud.plans', {})

local plans = {}

---crud looks up the maker of its plan for each select. It must be a crud that is recognised.
function plans.follow()
    local planner = package.loaded['crud.compare.plan']
    if planner and planner.new ~= hook.new then
        local make = planner.new --[[@as function]]
        function hook.new(...)
            local plan, err = make(...)
            hook.conditions = plan and plan.conditions
            hook.most_rows = plan and plan.total_tuples_count
            return plan, err
        end
        planner.new = hook.new
    end
end

---The size of `first`, if it was given and is known.
---@param conditions table Each plan has a table of its own.
---@return number?
function plans.most_rows(conditions)
    return conditions == hook.conditions and hook.most_rows or nil
end

return plans
