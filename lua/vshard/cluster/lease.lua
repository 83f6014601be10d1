-- A master's permission to send it direct writes over one link. It is `Lease` of
-- src/router/switchover.rs, which gives the reasons, and renews it.

local driver = require('vshard.driver')
local host = require('vshard.host')
local native = require('vshard.native')

-- The event loop's clock stands still while a fiber keeps the thread.
local exact_clock = host.is_tarantool and require('clock').monotonic or host.clock

---@class vshard.Lease
---@field link vshard.Link
---@field is_revoked boolean
---@field used_at number
---@field private valid_until number
local Lease = require('vshard.reload').class('Lease')

---@param name string
---@param id integer
---@param step string
---@param text? string
local function run_in_background(name, id, step, text)
    if step == 'failed' then
        error(text, 0)
    elseif step ~= 'done' then
        driver.spawn(name, id)
    end
end

---Outside Tarantool nobody would be there to renew it, or to report, between two calls.
---@param instance vshard.Instance
---@return boolean?
local function is_needed(instance)
    return host.is_tarantool and instance.view.is_ours and instance.replicaset.is_auto
end

---Whether a direct write may be queued on a link to the master now.
---@param link vshard.Link
---@return boolean
function Lease.permits(link)
    local self = link.lease
    if not self then
        return not is_needed(link.instance)
    end
    local now = exact_clock()
    self.used_at = now
    if now < self.valid_until then
        return true
    end
    -- Earlier writes that are taken back must come before this one.
    self:check()
    return false
end

---Asks for the link's lease, if it leads to a master that gives one. Does not yield.
---@param link vshard.Link
function Lease.request(link)
    local instance = link.instance
    if link.lease then
        link.lease.used_at = host.clock()
    elseif is_needed(instance) and link == (instance.replicaset.master or {}).link then
        local self = { link = link, is_revoked = false, used_at = host.clock(), valid_until = 0 }
        link.lease, link.switchover = setmetatable(self, Lease), link.switchover or 0
        local network = instance.replicaset.cluster.network
        run_in_background('lease', native.keep_lease(network, link, self))
    end
end

---Waits until a direct write may be queued. Otherwise returns how that write's attempt has ended.
---@param link vshard.Link
---@param deadline number
---@return vshard.Outcome?, string?
function Lease.await(link, deadline)
    Lease.request(link)
    local self, replicaset = link.lease, link.instance.replicaset
    while self and not self.is_revoked and not Lease.permits(link) do
        if not replicaset:wait(deadline) then
            link:probe()
            return 'timed_out'
        end
    end
    if self and self.is_revoked or not Lease.permits(link) then
        return 'unsent', link.reason or link.UNLEASED
    end
end

---Called at news of an instance that is not the master, once no new write can go to it.
---@param instance vshard.Instance
function Lease.follow(instance)
    local link, number = instance.link, instance.view.switchover
    if link and link.lease then
        link.lease:revoke()
    end
    if link and link.switchover and number then
        local network = instance.replicaset.cluster.network
        run_in_background('writer', native.report_writes(network, link, number))
    end
end

---@param time number
function Lease:extend(time)
    self.valid_until, self.link.switchover = time, 0
    self.link.instance.replicaset.changed:broadcast()
end

function Lease:revoke()
    if not self.is_revoked then
        self.is_revoked, self.link.lease = true, nil
        self.link:recall_direct_writes()
        self.link.instance.replicaset.changed:broadcast()
    end
end

---Called before the link is flushed: the process may have stood still since a write was queued.
function Lease:check()
    if self.valid_until > 0 and exact_clock() >= self.valid_until then
        self.valid_until = 0
        self.link:recall_direct_writes()
    end
end

return Lease
