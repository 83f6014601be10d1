-- A new master decides nothing about buckets until it has all that the other instances of its
-- replicaset have: its predecessor may have given a bucket away in a change that is still on
-- its way here.

local Service = require('vshard.service')
local buckets = require('vshard.storage.bucket.records')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local parallel = require('vshard.parallel')
local peers = require('vshard.storage.peers')
local replicas = require('vshard.storage.replicas')
local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')

local ROUND_TIME = 1
local COMMIT_PAUSE = 0.001

---@type { waits_for: string? }
local private = require('vshard.reload').keep('storage.catch_up', {})

local catch_up = {}

---This instance's position, once it can change `_bucket` no more, nor store or delete a bucket's
---rows. Deletions that arrived later could hit a bucket that has come back.
---@param timeout number
---@return { vclock: table }
function catch_up.checkpoint(timeout)
    local deadline = host.clock() + math.min(timeout, host.FOREVER)
    while state.is_master or buckets.has_pending_changes() or rows.writing > 0 do
        if host.clock() >= deadline then
            local reason = state.is_master and 'it is master too' or 'it is still writing'
            error(errors.timeout(reason), 0)
        end
        state.role_changed:wait(state.is_master and deadline - host.clock() or COMMIT_PAUSE)
    end
    return { vclock = box.info.vclock }
end

---@param instance vshard.Instance
local function catch_up_with(instance)
    local deadline = host.clock() + ROUND_TIME
    local link = peers.link(state.replicaset, instance, deadline)
    local answer = peers.ask(link, deadline + ROUND_TIME, 'storage_bucket_checkpoint', ROUND_TIME)
    if not replicas.await_own(answer.vclock, host.clock() + ROUND_TIME) then
        error('it has changes that have not arrived here', 0)
    end
end

catch_up.service = Service.single('master_sync', function(service)
    local reign, config = state.reign, state.config
    service.activity = 'catching up'
    local _, failures = parallel(replicas.others(), catch_up_with)
    -- An instance that has left the config may have passed on more since the others answered.
    if state.reign ~= reign or state.config ~= config then
        return 0
    end
    local id, err = next(failures)
    private.waits_for = id
    if id then
        local text = 'master %s moves no bucket until it has caught up with instance %s: %s. '
            .. 'Bring that instance back as a replica, or remove it from the config'
        return 0.05, text:format(state.instance.id, id, errors.describe(err))
    end
    log.info('this master has caught up with its replicaset')
    state.is_caught_up = true
    state.emit('role')
    return 0
end)

---The instance that this master has failed to catch up with.
---@return string?
function catch_up.waits_for()
    return catch_up.service.problem and private.waits_for
end

state.listen({ 'config', 'role' }, 'catch_up', function()
    catch_up.service:set_running(state.is_configured and state.is_master and not state.is_caught_up)
end)

return catch_up
