-- `Host` on what makes an instance writable: `read_only`, elections, and a cluster config.

local members = require('vshard.storage.members')
local private = require('vshard.host.private')
local role = require('vshard.storage.setup.role')
local state = require('vshard.storage.state')

local functions = {}

---@param is_read_only boolean
function functions.set_read_only(is_read_only)
    box.cfg({ read_only = is_read_only })
    role.refresh()
end

---@return 'off'|'voter'|'follower'|'leader'
function functions.candidacy()
    local mode = box.cfg.election_mode or 'off'
    if mode == 'off' or mode == 'voter' then
        return mode
    end
    return box.info.election.state == 'leader' and 'leader' or 'follower'
end

---@return string?
function functions.leader()
    for id, instance in pairs(state.replicaset.instances) do
        local entry = instance ~= state.instance and members.entry(instance)
        if entry and entry.id == box.info.election.leader then
            return id
        end
    end
end

---@return boolean
function functions.is_candidate()
    return box.cfg.election_mode == 'candidate' and not box.cfg.read_only
end

-- Before 2.10, `box.ctl.promote` returns before its election has been won.
local WRITABLE_TIME = 1

local function promote()
    local queue = box.info.synchro and box.info.synchro.queue or {}
    local has_other_owner = (queue.owner or 0) ~= 0 and queue.owner ~= box.info.id
    box.cfg({ read_only = false })
    if functions.candidacy() ~= 'off' or has_other_owner then
        assert(box.ctl.promote, 'this Tarantool has no box.ctl.promote')()
    end
    if not pcall(box.ctl.wait_rw, WRITABLE_TIME) then
        error('it stays read-only: ' .. tostring(box.info.ro_reason or box.info.status), 0)
    end
end

function functions.promote()
    local was_read_only = box.cfg.read_only
    local ok, err = pcall(promote)
    if not ok then
        pcall(box.cfg, { read_only = was_read_only })
    end
    role.refresh()
    if not ok and box.info.ro then
        error(err, 0)
    end
end

function functions.ask_for_election()
    box.ctl.promote()
    role.refresh()
end

---Whether the cluster config, as its sources have it now, makes this instance writable.
---@return boolean
function functions.is_appointed()
    local own, whole = private.reread_cluster_config()
    local mode = (own.replication or {}).failover or 'off'
    if mode == 'off' then
        return (own.database or {}).mode == 'rw'
    elseif mode ~= 'manual' then
        error('replication.failover has changed in the cluster config: reload that first', 0)
    end
    for _, group in pairs(whole.groups or {}) do
        for _, replicaset in pairs(group.replicasets or {}) do
            if (replicaset.instances or {})[box.info.name] then
                return replicaset.leader == box.info.name
            end
        end
    end
    return false
end

return functions
