-- Time, errors and the other instances, as the protocols in Rust reach them: one function
-- for each method of `Network` and `Link` in src/protocol/network.rs. None of them yields.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local native = require('vshard.native')

---@alias vshard.PeerKind 'ours'|'upstream'|'old'

local ORIGINS = { values = 'refused', raised = 'raised' }

---A waiter that no fiber waits on. It is its own cond, and passes the reply to a task.
---@class vshard.Relay: vshard.Future
---@field ticket? integer
local Relay = require('vshard.reload').class('Relay')

function Relay:broadcast()
    if self.ticket then
        local value, err = call.finish(self, 0)
        native.complete(self.ticket, not err, err or value, ORIGINS[self.outcome])
    end
end

local common = { wake = driver.wake, clock = host.clock, describe = errors.describe }

common.encode = host.wire.encode
common.note_failure = require('vshard.tasks').note_crash

---@param err any
---@return string? name, integer? bucket
function common.inspect_error(err)
    local name = errors.name_of(err)
    local id = name and host.lower(err.bucket_id)
    return name, type(id) == 'number' and id == id % 2 ^ 32 - id % 1 and id or nil
end

-- It hands the error over as it was raised, which a call from Rust would turn into text.
common.attempt = pcall

---@param fields table An `Error` of src/protocol/error.rs: its name, and its fields by theirs.
---@return vshard.Error
function common.make_error(fields)
    if fields.name == 'PLAIN' then
        return errors.make(fields.reason)
    elseif fields.name == 'TIMEOUT' then
        return errors.timeout(fields.reason)
    end
    return errors.from_fields(fields.name, fields)
end

---@param level 'info'|'warn'
---@param format string
---@param ... string
function common.log(level, format, ...)
    log[level](format, ...)
end

---@param link vshard.Link
---@param name string
---@param is_service boolean
---@param args? table|string
---@param ticket? integer Absent if nobody waits for the answer.
---@return vshard.Relay
function common.send(link, name, is_service, args, ticket)
    local relay = setmetatable({ link = link, ticket = ticket, outcome = false }, Relay)
    relay.cond, args = relay, args or {}
    if is_service then
        table.insert(args --[[@as table]], 1, name)
    end
    link:start(relay, is_service and call.SERVICE or 'vshard.storage.' .. name, args, 0, false)
    if relay.outcome then
        relay:broadcast()
    elseif not ticket then
        link:abandon(relay, false)
    end
    return relay
end

---@param relay vshard.Relay
function common.withdraw(relay)
    if not relay.outcome then
        relay.link:abandon(relay, true)
    end
end

---@param link vshard.Link
---@return boolean is_silent
function common.probe(link)
    link:probe()
    return link.is_silent == true
end

---@param replicaset vshard.Replicaset
---@param instance? vshard.Instance
---@param deadline number
---@param ticket integer
local function await_link(replicaset, instance, deadline, ticket)
    local ok, link, err = pcall(choice.link_to, replicaset, instance, deadline)
    native.complete(ticket, ok and link ~= nil, link or err)
end

---Adds the functions to a table.
---@param functions table<string, function>
---@param cluster vshard.Cluster
---@return table<string, function> functions
return function(functions, cluster)
    for name, func in pairs(common) do
        functions[name] = func
    end

    ---@param replicaset_id string
    ---@param instance_id? string By default, the master.
    ---@param deadline number
    ---@param ticket integer
    function functions.connect(replicaset_id, instance_id, deadline, ticket)
        local replicaset = cluster.replicasets[replicaset_id]
        if not replicaset then
            return native.complete(ticket, false, errors.new('NO_SUCH_REPLICASET', replicaset_id))
        end
        local instance = instance_id and replicaset.instances[instance_id]
        if instance_id and not instance then
            return native.complete(ticket, false, 'the config has no instance ' .. instance_id)
        end
        replicaset:demand()
        local link = (instance or replicaset.master or {}).link
        if link and link.state == 'open' then
            return native.complete(ticket, true, link)
        end
        host.spawn('vshard.connect', await_link, replicaset, instance, deadline, ticket)
    end

    ---@param id string
    function functions.recheck(id)
        if cluster.replicasets[id] then
            cluster.replicasets[id]:recheck()
        end
    end

    ---@param id string
    ---@return string?
    function functions.known_master(id)
        local master = cluster.replicasets[id] and cluster.replicasets[id].master
        return master and master.id
    end

    ---@param id string
    ---@return boolean
    function functions.is_switching(id)
        return cluster.replicasets[id] ~= nil and cluster.replicasets[id]:is_switching()
    end

    return functions
end
