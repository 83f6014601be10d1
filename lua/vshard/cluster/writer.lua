-- A link's part in a switchover. The master waits for the links whose writes its refusal would
-- fail, so those enrol, and say when their writes have ended: see src/storage/role/writers.rs.

local host = require('vshard.host')

local POLL_PAUSE = 0.001

local writer = {}

---@param link vshard.Link
---@param number integer The switchover's, or 0.
---@param is_done boolean
local function report(link, number, is_done)
    local waiter = { cond = host.cond(), outcome = false, takes_result = false }
    link:start(waiter, 'vshard.storage._call', { 'writer_report', number, is_done }, 0, false)
    if not waiter.outcome then
        link:abandon(waiter, false)
    end
end

---Called before a write that is direct, or that cannot be repeated. Outside Tarantool nobody
---would be there to report between two calls.
---@param link vshard.Link
function writer.enrol(link)
    local instance = link.instance
    if host.is_tarantool and instance.view.can_switch and instance.replicaset.is_auto then
        link.switchover = 0
        report(link, 0, false)
    end
end

---Called at news of an instance, once no new write can go to it.
---@param instance vshard.Instance
function writer.follow(instance)
    local link, number = instance.link, instance.view.switchover
    if not (link and link.switchover and number) or link.switchover == number then
        return
    end
    link.switchover = number
    -- A routed call needs no wait here: it has its reference before the report is read.
    local is_done = not link:mark_direct_writes()
    report(link, number, is_done)
    if not is_done then
        host.spawn('vshard.writer', function()
            while instance.view.switchover == number and link:has_marked_writes() do
                host.sleep(POLL_PAUSE)
            end
            if instance.view.switchover == number then
                report(link, number, true)
            end
        end)
    end
end

return writer
