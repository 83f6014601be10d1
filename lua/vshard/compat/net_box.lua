-- `replica.conn`: a real `net.box` connection, for packages that read a storage's schema from it.
-- The module's own calls do not use it, so it is opened only when someone asks. `net.box` learns of
-- a new schema only from a reply, and never that its connection has gone silent, so it is pinged.

local host = require('vshard.host')

local RECONNECT_AFTER = 0.5
-- Callers read `conn.space` at once, so they wait this long for a schema that is on its way.
local SCHEMA_TIMEOUT = 2
local SETTLED = { active = true, error = true, error_reconnect = true, closed = true }

---@class vshard.NetBox
---@field conn any
---@field private instance vshard.Instance
---@field private fetches_schema boolean
---@field private version? integer The schema's, as a link last heard it.
---@field private due_until number Until then, callers wait for the round that has been asked for.
---@field private asked integer Rounds that have been asked for.
---@field private served integer
---@field private is_silent? boolean The last round got no answer.
---@field private checked_at? number
---@field private checked_for? vshard.Config
---@field private changed vshard.Cond
local NetBox = require('vshard.reload').class('NetBox')

---A router may run with `box` not configured, and then `box.is_in_txn` cannot be read.
---@return boolean
local function is_in_transaction()
    return type(box.cfg) ~= 'function' and box.is_in_txn()
end

---Also if its fiber has been cancelled, as Cartridge does when it reloads roles.
---@return boolean
function NetBox:has_ended()
    local state, worker = self.conn.state, host.worker_of(self.conn)
    return state == 'closed' or state == 'error' or (worker ~= nil and worker:status() == 'dead')
end

---Whether it alone has gone silent, as a connection that a firewall has forgotten does.
---@return boolean?
function NetBox:is_forsaken()
    return self.is_silent and self.instance.view.is_connected
end

---Whether it has been handed out in this turn of the event loop, and nothing has happened to it
---since. crud reads `conn` four times for each call.
---@param config vshard.Config
---@return boolean
function NetBox:was_just_checked(config)
    return self.checked_at == host.clock()
        and self.checked_for == config
        and self.served == self.asked
        and self.conn.state == 'active'
        and not self.is_silent
        and not self.instance.is_removed
end

---Has the connection brought up to date now.
function NetBox:refresh()
    self.asked, self.due_until = self.asked + 1, host.clock() + SCHEMA_TIMEOUT
    self.changed:broadcast()
end

---@param version integer From a reply on the instance's link.
function NetBox:note_schema(version)
    local is_news = version ~= self.version and version ~= self.conn.schema_version
    self.version = version
    if is_news and version ~= 0 and self.fetches_schema then
        self:refresh()
    end
end

---@private
function NetBox:follow()
    local conn, instance = self.conn, self.instance
    while instance.net_box == self and not self:has_ended() do
        local round, is_answered = self.asked, true
        if conn.state == 'error_reconnect' and instance.view.is_connected then
            conn:wait_connected(SCHEMA_TIMEOUT)
        elseif conn.state == 'active' then
            is_answered = conn:ping({ timeout = SCHEMA_TIMEOUT }) or conn.state ~= 'active'
        end
        -- A large schema may take long to arrive, and a new connection would be no quicker.
        local patience = instance.replicaset.cluster.config.options.failover.ping_timeout
        patience = math.min(math.max(patience, SCHEMA_TIMEOUT), host.FOREVER)
        self.is_silent = not (is_answered and conn:wait_state(SETTLED, patience))
        self.served = round
        self.changed:broadcast()
        if self.asked == round then
            local interval = instance.replicaset.cluster.config.options.failover.interval
            self.changed:wait(math.min(interval, host.FOREVER))
        end
        host.check_cancelled()
    end
end

---@private
function NetBox:await_schema()
    local round, deadline = self.asked, self.due_until
    while self.served < round and host.clock() < deadline and not self:has_ended() do
        if self.instance:is_down() or self:is_forsaken() or is_in_transaction() then
            return
        end
        self.changed:wait(deadline - host.clock())
        host.check_cancelled()
    end
end

function NetBox:close()
    host.spawn('vshard.disconnect', function()
        pcall(self.conn.close, self.conn)
        self.changed:broadcast()
    end)
end

---@private
---@param instance vshard.Instance
---@return vshard.NetBox
function NetBox.open(instance)
    local config, uri = instance.replicaset.cluster.config, instance.options.uri
    local password = config.native:password(instance.replicaset.id, instance.id)
    -- Before 2.10, which brought `parse_many`, a URI has no parameters.
    local params = uri.interface and require('uri').parse_many and { interface = uri.interface }
    local address = params and { uri = uri.address, params = params } or uri.address
    local self = setmetatable({
        instance = instance,
        fetches_schema = config.options.connection_fetch_schema,
        conn = require('net.box').connect(address, {
            user = uri.login,
            password = password or uri.login and '',
            reconnect_after = RECONNECT_AFTER,
            wait_connected = false,
            fetch_schema = config.options.connection_fetch_schema,
        }),
        asked = 0,
        served = 0,
        changed = host.cond(),
    }, NetBox)
    self:refresh()
    host.spawn('vshard.net_box', function()
        -- Without its fiber it would fall behind. The next caller gets a new one.
        if not pcall(self.follow, self) or self:has_ended() then
            pcall(self.close, self)
        end
    end)
    return self
end

---The connection to an instance, or to the one that has taken its id in a later config. For an
---instance that has left the config it is the closed one, if there was any. Nil outside Tarantool.
---@param instance vshard.Instance
---@return any
function NetBox.connection(instance)
    if not host.is_tarantool then
        return nil
    end
    local cluster, known = instance.replicaset.cluster, instance.net_box
    if known and known:was_just_checked(cluster.config) then
        return known.conn
    elseif instance.is_removed then
        local replicaset = cluster.replicasets[instance.replicaset.id]
        local successor = replicaset and replicaset.instances[instance.id]
        if not successor then
            return instance.net_box and instance.net_box.conn
        end
        instance = successor
    end
    instance.replicaset:demand()
    local self = instance.net_box
    local is_as_configured = self
        and self.fetches_schema == cluster.config.options.connection_fetch_schema
    if not self or self:has_ended() or not is_as_configured then
        if self then
            self:close()
        end
        self = NetBox.open(instance)
        instance.net_box = self
    end
    self:await_schema()
    if self:is_forsaken() and instance.net_box == self and not instance.is_removed then
        -- It may only be slow, so it is left open for those who hold it, until it is collected.
        instance.net_box = NetBox.open(instance)
    end
    if instance.net_box and instance.net_box ~= self then
        self = instance.net_box --[[@as vshard.NetBox]]
        self:await_schema()
    end
    if instance.is_removed then
        return NetBox.connection(instance)
    end
    self.checked_at, self.checked_for = host.clock(), cluster.config
    return self.conn
end

return NetBox
