-- Positions in replication. Component 0 counts local changes, which are not replicated.

local vclock = {}

---Whether `have` includes all of `want`.
---@param have? table<integer, integer>
---@param want table<integer, integer>
---@return boolean
function vclock.covers(have, want)
    for id, position in pairs(want) do
        if id ~= 0 and position ~= nil and (have and have[id] or 0) < position then
            return false
        end
    end
    return true
end

---A number that grows whenever the position does.
---@param position? table<integer, integer>
---@return number
function vclock.sum(position)
    local sum = 0
    for id, count in pairs(position or {}) do
        sum = sum + (id ~= 0 and tonumber(count) or 0)
    end
    return sum
end

return vclock
