-- Creates the schema on a master, or brings an older one up to date. Each step can be repeated
-- and the version is written last, so a run that was cut short is finished by the next.

local Service = require('vshard.service')
local buckets = require('vshard.storage.bucket.records')
local exports = require('vshard.storage.exports')
local host = require('vshard.host')
local log = require('vshard.log')
local state = require('vshard.storage.state')

local VERSION = { 0, 1, 41, 0 }
local FORMAT = {
    { 'id', 'unsigned' },
    { 'status', 'string' },
    { 'destination', 'string', is_nullable = true },
    { 'opts', 'map', is_nullable = true },
}
-- What marked the schema before it had versions.
local FIRST_MARK = 'oncevshard:storage:1'

-- A master that is read-only for now is looked at again this often.
local WRITABLE_PAUSE = 0.1

local private = require('vshard.reload').keep('storage.schema', {
    is_deployed = false,
    is_deploying = false,
})

local schema = {}

---@return boolean
local function is_outdated()
    local stored = box.space._schema:get('vshard_version')
    for i, part in ipairs(VERSION) do
        if not stored or stored[i + 1] ~= part then
            return not stored or stored[i + 1] < part
        end
    end
    return false
end

local function deploy()
    local manages_access = state.config.options.schema_management_mode == 'auto'
    local functions = exports.compile(exports.log[#exports.log])
    if manages_access then
        exports.deploy_funcs(functions)
    end
    -- Rights are granted once. What an administrator has changed since then stays so.
    if not is_outdated() and buckets.space() then
        return
    end
    local space = box.schema.space.create('_bucket', { if_not_exists = true })
    space:format(FORMAT)
    space:create_index('pk', { parts = { 'id' }, if_not_exists = true })
    space:create_index('status', { parts = { 'status' }, unique = false, if_not_exists = true })
    local login = state.instance.options.uri.login
    if manages_access and login then
        local password = state.config.native:password(state.replicaset.id, state.instance.id)
        box.schema.user.create(login, { password = password, if_not_exists = true })
        box.schema.user.grant(login, 'replication', nil, nil, { if_not_exists = true })
        exports.deploy_privs(functions, login)
    end
    box.space._schema:delete(FIRST_MARK)
    box.space._schema:replace({ 'vshard_version', unpack(VERSION) })
    log.info('the schema is now %s', table.concat(VERSION, '.'))
end

---Does nothing on an instance that cannot write. Returns whether the schema is in place.
---@return boolean
function schema.ensure()
    while private.is_deploying do
        host.sleep(WRITABLE_PAUSE)
    end
    if not private.is_deployed and state.is_master and not box.info.ro then
        private.is_deploying = true
        local ok, err = pcall(deploy)
        private.is_deploying, private.is_deployed = false, ok
        if not ok then
            error(err, 0)
        end
    end
    buckets.space()
    return private.is_deployed
end

local service = Service.single('schema', function(service)
    service:set_running(not schema.ensure() and state.is_master)
    return WRITABLE_PAUSE
end)

function schema.reconcile()
    service:set_running(state.is_configured and state.is_master and not private.is_deployed)
end

return schema
