-- `replica.conn`: a real `net.box` connection, for packages that read a storage's schema from it.
-- The module's own calls do not use it, so it is opened only when someone asks.

local host = require('vshard.host')

local RECONNECT_AFTER = 0.5
-- Callers read `conn.space` at once, so the first access waits this long for the schema.
local SCHEMA_TIMEOUT = 2

local net_box = {}

---A router may run with `box` not configured, and then `box.is_in_txn` cannot be read.
---@return boolean
local function is_in_transaction()
    return type(box.cfg) ~= 'function' and box.is_in_txn()
end

---Nil outside Tarantool.
---@param instance vshard.Instance
---@return any
function net_box.connection(instance)
    if not host.is_tarantool or instance.is_removed then
        return nil
    end
    local conn = instance.net_box
    if not conn or conn.state == 'closed' or conn.state == 'error' then
        local config, uri = instance.replicaset.cluster.config, instance.options.uri
        local password = config.native:password(instance.replicaset.id, instance.id)
        conn = require('net.box').connect(uri.address, {
            user = uri.login,
            password = password or uri.login and '',
            reconnect_after = RECONNECT_AFTER,
            wait_connected = false,
            fetch_schema = config.options.connection_fetch_schema,
        })
        instance.net_box = conn
    end
    local is_first_attempt = conn.error == nil and conn.space == nil and conn.state ~= 'active'
    if is_first_attempt and not instance:is_down() and not is_in_transaction() then
        conn:wait_state(
            { active = true, error = true, error_reconnect = true, closed = true },
            SCHEMA_TIMEOUT
        )
    end
    return conn
end

return net_box
