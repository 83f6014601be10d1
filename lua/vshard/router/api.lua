-- The public methods of a router. The module `vshard.router` has the same, for the static one.

local Router = require('vshard.router.router')
local call = require('vshard.cluster.call')
local calls = require('vshard.router.calls')
local crud = require('vshard.compat.crud')
local errors = require('vshard.error')
local host = require('vshard.host')
local info = require('vshard.router.info')
local keys = require('vshard.router.keys')
local log = require('vshard.log')
local many = require('vshard.router.many')
local map = require('vshard.router.map')
local parallel = require('vshard.parallel')

local ROUTE_TIMEOUT = 2

-- These raise ROUTER_IS_DISABLED unless the router is configured and enabled.
local guarded = {
    bootstrap = require('vshard.router.bootstrap'),
    buckets_info = info.buckets,
    callro_many = many.callro,
    callrw_many = many.callrw,
    map_callro = map.callro,
    map_callrw = map.callrw,
    session = require('vshard.router.session'),
    switchover = require('vshard.router.switchover'),
}

---@param router vshard.Router
---@param bucket integer
---@return table? replicaset, vshard.Error?
function guarded.route(router, bucket)
    if type(bucket) ~= 'number' then
        error('Usage: router.route(bucket_id)', 0)
    elseif router.routes.map[bucket] == nil and not router.miscount then
        return nil, errors.new('NO_ROUTE_TO_BUCKET', bucket)
    end
    local replicaset, err = router.routes.map[bucket] or nil, nil
    if not (replicaset or router.miscount) then
        replicaset, err = router.routes:locate(bucket, host.clock() + ROUTE_TIMEOUT)
    end
    if router.miscount or not replicaset then
        return nil, crud.explained(router:refusal() or err)
    end
    crud.note_route(bucket)
    return router.replicasets[replicaset.id]
end

---@param router vshard.Router
---@return table<string, table>
function guarded.routeall(router)
    crud.note_routeall()
    return router.replicasets
end

---@param router vshard.Router
---@return integer
function guarded.bucket_count(router)
    return router.config.options.bucket_count
end

---@param name string
---@param bytes_of fun(key: any): string
---@return fun(router: vshard.Router, key: any): integer
local function hasher(name, bytes_of)
    return function(router, key)
        if host.is_null(key) then
            error(('Usage: vshard.router.%s(key)'):format(name), 0)
        end
        return host.wire.bucket_id(bytes_of(key), router.config.options.bucket_count)
    end
end

guarded.bucket_id_strcrc32 = hasher('bucket_id_strcrc32', keys.as_text)
guarded.bucket_id_mpcrc32 = hasher('bucket_id_mpcrc32', keys.as_msgpack)

local has_warned = false

---@param router vshard.Router
---@param key any
---@return integer
function guarded.bucket_id(router, key)
    if not has_warned then
        has_warned = true
        log.warn('bucket_id() is deprecated; bucket_id_strcrc32() gives the same ids')
    end
    return guarded.bucket_id_strcrc32(router, key)
end

---Waits until every master's replicas have all that it has written.
---@param router vshard.Router
---@param timeout? number
---@return true?, vshard.Error?
function guarded.sync(router, timeout)
    timeout = host.lower(timeout) or router.config.options.sync_timeout
    if type(timeout) ~= 'number' then
        error('Usage: vshard.router.sync([timeout: number])', 0)
    elseif timeout < 0 then
        return nil, errors.timeout()
    end
    timeout = math.min(timeout, host.FOREVER)
    local _, failures = parallel(router.cluster.replicasets, function(replicaset)
        return call.master(replicaset, 'vshard.storage.sync', { timeout }, timeout)
    end)
    local id, err = next(failures)
    if id then
        err = errors.make(err)
        err.replicaset = id
        return nil, err
    end
    return true
end

---@param router vshard.Router
---@param label string
---@param opts? table As for `map_callrw`.
---@return table?, vshard.Error?
function guarded.create_cluster_recovery_point(router, label, opts)
    if type(label) ~= 'string' then
        error('Usage: router.create_cluster_recovery_point(label, opts)', 0)
    end
    local points, err, id =
        map.callrw(router, call.SERVICE, { 'create_replicaset_recovery_point', label }, opts)
    if err then
        err.replicaset = id
        return nil, err
    end
    return points
end

---@param router vshard.Router
function guarded.discovery_wakeup(router)
    router.discovery:wakeup()
end

---@param router vshard.Router
---@param mode 'on'|'off'|'once'
function guarded.discovery_set(router, mode)
    if mode ~= 'on' and mode ~= 'off' and mode ~= 'once' then
        error("Usage: discovery_set(mode), where mode is 'on', 'off' or 'once'", 0)
    end
    router:set_discovery_mode(mode)
end

---@param router vshard.Router
---@param bucket integer
function guarded._bucket_reset(router, bucket)
    router.routes:set(bucket, nil)
end

---@param router vshard.Router
function guarded._route_map_clear(router)
    router.routes:clear()
end

---@type table<string, fun(router: vshard.Router, ...): ...>
local api = {}

for name, method in pairs(guarded) do
    api[name] = function(router, ...)
        router:check_enabled()
        return method(router, ...)
    end
end

-- These make that check themselves, off their fast path.
for name, method in pairs(calls) do
    api[name] = method
end

---@param router vshard.Router
---@param opts? { with_services: boolean? }
---@return table
function api.info(router, opts)
    router:check_configured()
    return info.router(router, opts)
end

---Starts a search round in every auto replicaset, and does not wait for it.
---@param router vshard.Router
function api.master_search_wakeup(router)
    for id, replicaset in pairs(router.config and router.cluster.replicasets or {}) do
        if replicaset.is_auto then
            router.cluster.native:recheck(id, true)
        end
    end
end

---Adds the trigger `new` and removes `old`. A trigger gets the replicaset's id, its new master's
---and its last one's; a master that is not known is nil.
---@param router vshard.Router
---@param new? fun(replicaset: string, master: string?, previous: string?)
---@param old? function
---@return function? new
function api.on_master_change(router, new, old)
    if type(new or old) ~= 'function' or type(old or new) ~= 'function' then
        error('Usage: on_master_change(new_function[, old_function])', 0)
    end
    for i, trigger in ipairs(router.master_triggers) do
        if trigger == old then
            table.remove(router.master_triggers, i)
            break
        end
    end
    table.insert(router.master_triggers, new)
    return new
end

---@param router vshard.Router
function api.enable(router)
    router:set_enabled(true)
end

---@param router vshard.Router
function api.disable(router)
    router:set_enabled(false)
end

api.cfg = Router.configure
api.cluster_status = require('vshard.router.status')
api.top_buckets = require('vshard.router.top')

if host.catch_up then
    for name, method in pairs(api) do
        api[name] = function(...)
            host.catch_up()
            return method(...)
        end
    end
end

return api
