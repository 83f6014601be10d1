-- Whether this instance is master, and telling those who want to know: routers, by a broadcast
-- or by answering their long polls, the user's triggers, and the services.

local Service = require('vshard.service')
local driver = require('vshard.driver')
local guard = require('vshard.storage.setup.guard')
local host = require('vshard.host')
local log = require('vshard.log')
local new_triggers = require('vshard.host.private').new_triggers
local schema = require('vshard.storage.setup.schema')
local state = require('vshard.storage.state')

-- A parked call holds one of the `net_msg_max` messages that the instance can work on.
local PARKED_SHARE = 1 / 8
local LONGEST_PARKING = 5
-- The watcher wakes this often to notice that it has been stopped.
local WATCH_TIME = 1
-- A new master serves the writes that have waited for it before it starts its services.
local HEAD_START = 0.02

local private = require('vshard.reload').keep('storage.role', {
    triggers = {
        [true] = new_triggers('on_master_enable'),
        [false] = new_triggers('on_master_disable'),
    },
    ---@type boolean[] Changes of role whose triggers have yet to run.
    backlog = {},
    is_running_triggers = false,
    parked = 0,
})

local role = {}

---Runs the user's triggers for the changes so far, in order.
function role.run_triggers()
    if private.is_running_triggers then
        return
    end
    private.is_running_triggers = true
    while #private.backlog > 0 do
        if #private.backlog == 1 and state.is_taking_over then
            pcall(driver.finish, state.core:await_take_over())
        end
        local triggers = private.triggers[table.remove(private.backlog, 1)]
        local ok, err = pcall(triggers.run, triggers)
        if not ok then
            log.error('a trigger on the change of role failed: %s', err)
        end
    end
    private.is_running_triggers = false
end

local function broadcast()
    if box.broadcast and state.is_configured then
        private.broadcast_config = state.config
        box.broadcast('vshard.role', {
            is_master = state.says_master,
            is_taking_over = state.is_taking_over,
            life = state.life,
            epoch = state.epoch,
        })
    end
end

---Puts in force what the protocols have decided. Does not yield.
---@param standing table See `RoleState` in src/storage/host/role.rs.
function role.publish(standing)
    state.says_master, state.is_taking_over = standing.says_master, standing.is_taking_over
    state.takes_writes, state.is_draining = standing.takes_writes, standing.is_draining
    state.life = standing.life
    guard()
    state.role_changed:broadcast()
    broadcast()
end

---Starts or stops every service, in order, after a change of the config or of the role.
function role.reconcile()
    role.watcher:set_running(state.replicaset.is_auto)
    if private.broadcast_config ~= state.config then
        broadcast()
    end
    schema.reconcile()
    state.core:reconcile()
end

---Does not yield. The caller sees to `run_triggers`.
---@param is_master boolean
function role.set(is_master)
    if is_master == state.is_master then
        return
    end
    state.is_master, state.epoch = is_master, state.epoch + 1
    state.core:set_master(is_master)
    log.info('this instance %s', is_master and 'is master now' or 'is no longer master')
    table.insert(private.backlog, is_master)
    if not is_master then
        return role.reconcile()
    end
    host.spawn('vshard.promotion', function()
        pcall(host.sleep, HEAD_START)
        role.reconcile()
    end)
end

---In an auto replicaset, makes the role follow `box.info.ro`.
function role.refresh()
    if state.replicaset.is_auto and state.is_master == box.info.ro then
        role.set(not state.is_master)
        host.spawn('vshard.on_master', role.run_triggers)
    end
end

---The election term, or 0 where there are no elections.
---@return integer
function role.term()
    local mode = box.cfg.election_mode
    return mode and mode ~= 'off' and box.info.election.term or 0
end

---Answers once the role differs from the one that the caller knows.
---@param was_master boolean
---@param timeout number
---@param was_taking_over? boolean
---@return 'changed'|'unchanged'|'full'|'stopping'
function role.await_change(was_master, timeout, was_taking_over)
    local function is_as_known()
        return state.says_master == was_master
            and state.life == 'running'
            and (was_taking_over == nil or state.is_taking_over == was_taking_over)
    end
    role.refresh()
    if is_as_known() then
        if private.parked + 1 > box.cfg.net_msg_max * PARKED_SHARE then
            return 'full'
        end
        local deadline = host.clock() + math.min(timeout, LONGEST_PARKING)
        private.parked = private.parked + 1
        pcall(function()
            while is_as_known() and host.clock() < deadline do
                state.role_changed:wait(deadline - host.clock())
            end
        end)
        private.parked = private.parked - 1
    end
    return is_as_known() and 'unchanged' or state.life == 'running' and 'changed' or 'stopping'
end

---@return integer count The calls that wait in `await_change`.
function role.count_parked()
    return private.parked
end

---Sets, replaces, removes or lists triggers, as `box` does. A new one runs at once if the
---instance has that role already.
---@param is_master boolean
---@return fun(new: function?, old: function?): any
function role.trigger_setter(is_master)
    return function(new, old)
        local result = private.triggers[is_master](new, old)
        if new ~= nil and old == nil and state.is_master == is_master then
            new()
        end
        return result
    end
end

role.watcher = Service.single('instance_watch', function(service)
    role.refresh()
    service.activity = 'idling'
    pcall(box.info.ro and box.ctl.wait_rw or box.ctl.wait_ro, WATCH_TIME)
    if service:is_running() then
        role.refresh()
    end
    return 0
end)

return role
