-- `replicaset:locate_master()`. The runtime follows the master by itself, but a caller who has just
-- made a switch may be ahead of it. So this asks the instances, and waits for the runtime to agree.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local host = require('vshard.host')

local TIMEOUT = 5
-- An instance that was last seen down or disabled gets this long to show that it is back.
local SECOND_CHANCE = 0.1
local QUESTION = { 'info', { extended = true } }

---@param instance vshard.Instance
---@param deadline number
---@return boolean? is_master Or is about to be. Nil if it did not say.
local function ask(instance, deadline)
    if instance.view.trouble then
        deadline = math.min(deadline, host.clock() + SECOND_CHANCE)
    end
    local link = choice.link_to(instance.replicaset, instance, deadline)
    local info = link and call.finish(call.start(link, call.SERVICE, QUESTION), deadline)
    if type(info) == 'table' then
        return info.is_master == true or (info.extended or {}).is_taking_over == true
    end
end

---Returns whether the master is known, whether it was known before, and the error if it is not.
---@param replicaset vshard.Replicaset
---@return boolean, boolean, vshard.Error?
return function(replicaset)
    if not replicaset.is_auto then
        return true, true
    end
    local known, deadline = replicaset.master, host.clock() + TIMEOUT
    local is_master, pending, has_claimant = {}, 0, false
    replicaset:demand()
    replicaset:hurry()
    for _, instance in pairs(replicaset.instances) do
        pending = pending + 1
        host.spawn('vshard.locate_master', function()
            is_master[instance] = select(2, pcall(ask, instance, deadline))
            pending, has_claimant = pending - 1, has_claimant or is_master[instance] == true
            replicaset.changed:broadcast()
        end)
    end
    repeat
        local master = replicaset.master
        if master and is_master[master] == true then
            return true, master == known
        end
        local has_resigned = master and is_master[master] == false
        local may_change = pending > 0 or has_claimant or has_resigned or replicaset:is_switching()
    until not may_change or not replicaset:wait(deadline)
    return false, false, replicaset:misnamed() or replicaset:missing_master()
end
