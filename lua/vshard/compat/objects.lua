-- The replicaset and replica objects that `route` and `routeall` give. They are views of the
-- cluster's own state, made anew by each `cfg`. No password is among the fields that print.

local Lease = require('vshard.cluster.lease')
local NetBox = require('vshard.compat.net_box')
local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local consts = require('vshard.consts')
local crud = require('vshard.compat.crud')
local errors = require('vshard.error')
local host = require('vshard.host')
local locate_master = require('vshard.compat.locate_master')
local parallel = require('vshard.parallel')
local reload = require('vshard.reload')
local stats = require('vshard.cluster.stats')

local SEARCH_TIMEOUT = 5

---An attempt on the fast path that gave no values.
---@alias vshard.DirectAttempt { started: number?, link: vshard.Link?, outcome: any, value: any }

---@type vshard.DirectAttempt
local NO_ATTEMPT = {}

---What an object stands for, and whether its config has been replaced.
---@alias vshard.Binding { target: any, edition: vshard.Edition }
---@alias vshard.Edition { is_outdated: boolean?, config: vshard.Config, router: vshard.Router? }

---@param timeout any
---@return number
local function deadline_after(timeout)
    return host.clock() + math.min(host.lower(timeout) or host.FOREVER, host.FOREVER)
end

---@param replicaset vshard.Replicaset
---@param request vshard.Request
---@param first? vshard.DirectAttempt
---@return string? outcome, any value_or_error
local function try(replicaset, request, first)
    local flaw = call.flaw(request)
    if flaw then
        return nil, errors.make(flaw)
    end
    first = first or NO_ATTEMPT
    local started = first.started or host.clock()
    request.deadline = request.deadline - (host.clock() - started)
    local outcome, value = call.perform(replicaset, request, first.link, first.outcome, first.value)
    stats.count_call(replicaset.stats, started, not outcome)
    return outcome, value
end

---What a direct call returns: its first three results, or `nil, err`.
---@param outcome? string
---@param value any
---@return any, any, any
local function results_of(outcome, value)
    if not outcome then
        return nil, value
    elseif outcome == 'future' or type(value) ~= 'table' then
        return value, nil, nil
    elseif host.is_null(value[1]) then
        return nil, value[2], value[3]
    end
    return value[1], value[2], value[3]
end

---@param how table Fields of the request.
---@return function
local function reader(how)
    return function(replicaset, _, func, args, opts, first)
        local request = call.request(func, args, opts, consts.CALL_TIMEOUT_MAX)
        if not first and request.deadline <= host.clock() then
            return nil, errors.timeout()
        end
        request.prefers_replica, request.is_balanced = how.prefers_replica, how.is_balanced
        local outcome, value = try(replicaset, request, first)
        if not outcome and request.outcome == 'raised' and not errors.name_of(value) then
            return nil, value, nil
        end
        return results_of(outcome, value)
    end
end

-- Each method takes what the object stands for, the object, and the caller's arguments.
local replicaset_methods = {
    callro = reader({}),
    callbro = reader({ is_balanced = true }),
    callre = reader({ prefers_replica = true }),
    callbre = reader({ prefers_replica = true, is_balanced = true }),
}

---With no timeout given, each timeout doubles the next call's, and each answer shortens it.
---@param replicaset vshard.Replicaset
function replicaset_methods.callrw(replicaset, _, func, args, opts, first_attempt)
    local master = replicaset.master
    local request =
        call.request(func, args, opts, master and master.network_timeout or SEARCH_TIMEOUT)
    request.is_write = true
    local outcome, value = try(replicaset, request, first_attempt)
    local first, second, third = results_of(outcome, value)
    if master and not (type(opts) == 'table' and (opts.timeout or opts.is_async)) then
        local has_timed_out = first == nil and host.clock() >= request.deadline
        local timeout = master.network_timeout * (has_timed_out and 2 or 0.95)
        master.network_timeout =
            math.max(math.min(timeout, consts.CALL_TIMEOUT_MAX), consts.CALL_TIMEOUT_MIN)
    end
    if not outcome and errors.name_of(value) == 'MISSING_MASTER' then
        return nil, value
    end
    return first, second, third
end

---Gives a method a fast path, for a call with a timeout over an open link, as crud makes them.
---@param general function
---@param shortcut? 'write_link'|'read_link' The field of a replicaset that holds the link to use.
---@return function
local function with_shortcut(general, shortcut)
    local is_write = shortcut == 'write_link'
    return function(replicaset, object, func, args, opts)
        local link, timeout = replicaset[shortcut], call.plain_timeout(opts)
        if not (link and timeout and type(func) == 'string' and type(args) == 'table') then
            return general(replicaset, object, func, args, opts)
        elseif is_write and not Lease.permits(link) then
            return general(replicaset, object, func, args, opts)
        end
        local started = host.clock()
        replicaset.used_at = started
        local outcome, value = link:call(func, args, 0, is_write, timeout)
        if outcome == 'values' then
            stats.count_call(replicaset.stats, started)
            return results_of(outcome, value)
        end
        local first = { started = started, link = link, outcome = outcome, value = value }
        return general(replicaset, object, func, args, opts, first)
    end
end

local SHORTCUTS = { callrw = 'write_link', callro = 'read_link' }
-- The methods by which crud sends its requests.
local IS_HOOKED = {}
for name, method in pairs(replicaset_methods) do
    replicaset_methods[name], IS_HOOKED[name] = with_shortcut(method, SHORTCUTS[name]), true
end

replicaset_methods.call = replicaset_methods.callrw

---Runs `job` for each instance but `opts.except`. Returns the results, or `nil, err, id`.
---@param replicaset vshard.Replicaset
---@param opts table
---@param job fun(instance: vshard.Instance): any, any
---@return table?, vshard.Error?, string?
local function on_each(replicaset, opts, job)
    local results, failures = parallel(replicaset.instances, function(instance, id)
        if id ~= opts.except then
            return job(instance)
        end
    end)
    local id, err = next(failures)
    if id then
        return nil, err, id
    end
    return results
end

---@param replicaset vshard.Replicaset
function replicaset_methods.map_call(replicaset, _, func, args, opts)
    opts = host.lower(opts) or {}
    return on_each(replicaset, opts, function(instance)
        local request =
            call.request(func, args, { timeout = opts.timeout }, consts.CALL_TIMEOUT_MIN)
        request.instance, request.is_write = instance, true
        local outcome, value = try(replicaset, request)
        if not outcome then
            return nil, value
        end
        return value
    end)
end

---@param replicaset vshard.Replicaset
---@param deadline number
---@param instance? vshard.Instance By default, the master.
---@return number? time_left, vshard.Error?
local function await_link(replicaset, deadline, instance)
    local link, err = choice.link_to(replicaset, instance, deadline)
    if link then
        return math.max(deadline - host.clock(), 0)
    elseif errors.name_of(err) then
        return nil, err
    end
    return nil, errors.timeout(errors.describe(err))
end

---@param replicaset vshard.Replicaset
function replicaset_methods.wait_connected(replicaset, _, timeout)
    return await_link(replicaset, deadline_after(timeout))
end

---@param replicaset vshard.Replicaset
function replicaset_methods.wait_connected_all(replicaset, _, opts)
    opts = host.lower(opts) or {}
    local deadline = deadline_after(opts.timeout)
    local ok, err, id = on_each(replicaset, opts, function(instance)
        return await_link(replicaset, deadline, instance)
    end)
    if not ok then
        return nil, err, id
    end
    return math.max(deadline - host.clock(), 0)
end

---@param replicaset vshard.Replicaset
function replicaset_methods.wait_master(replicaset, object, timeout)
    local deadline = deadline_after(timeout)
    local master, err = replicaset:await_master(deadline)
    if not master then
        return nil, err
    end
    return object.replicas[master.id], math.max(deadline - host.clock(), 0)
end

replicaset_methods.locate_master = locate_master

---@param replicaset vshard.Replicaset
function replicaset_methods.connect_master(replicaset)
    if not replicaset.master then
        return nil, replicaset:missing_master()
    end
    replicaset.master:connect()
    return NetBox.connection(replicaset.master)
end

replicaset_methods.connect = replicaset_methods.connect_master

---@param replicaset vshard.Replicaset
function replicaset_methods.connect_all(replicaset)
    replicaset:demand()
    for _, instance in pairs(replicaset.instances) do
        instance:connect()
    end
end

-- Fields that change, or that must not print, are looked up when they are read.
local replicaset_fields = {
    master = function(replicaset, object)
        local master = replicaset:presumed_master()
        return master and object.replicas[master.id]
    end,
    replica = function(replicaset, object)
        return replicaset.reader and object.replicas[replicaset.reader.id]
    end,
    bucket_count = function(replicaset)
        return replicaset.bucket_count
    end,
}

local replica_methods = {}

---Returns true and the results, or `false, nil, err`.
---@param instance vshard.Instance
function replica_methods.call(instance, _, func, args, opts)
    local request = call.request(func, args, opts, instance.network_timeout)
    request.instance, request.is_write = instance, true
    local outcome, value = try(instance.replicaset, request)
    if not outcome then
        return false, nil, value
    end
    return true, results_of(outcome, value)
end

---@param instance vshard.Instance
function replica_methods.is_connected(instance)
    instance.replicaset:demand()
    return instance.view.is_connected == true
end

replica_methods.check_is_connected = replica_methods.is_connected

replica_methods.connect = NetBox.connection

---Lets go of `conn`. The module's own connections stay while the config lists the instance.
---@param instance vshard.Instance
function replica_methods.detach_conn(instance)
    instance:close_net_box()
end

---@param instance vshard.Instance
function replica_methods.safe_uri(instance)
    return instance.options.uri.safe
end

local replica_fields = {
    uri = function(instance, _, edition)
        return edition.config:instance_source(instance.replicaset.id, instance.id).uri
    end,
    conn = NetBox.connection,
    net_timeout = function(instance)
        return instance.network_timeout
    end,
}

---@param kind string
---@param methods table<string, function>
---@param fields table<string, function>
---@return fun(object: table, target: any, edition: table, text: fun(): string): table
local function maker(kind, methods, fields)
    local checked = {}
    for name, method in pairs(methods) do
        local is_hooked = IS_HOOKED[name]
        checked[name] = function(object, a, b, c)
            ---@type vshard.Binding
            local binding = getmetatable(object)
            if type(binding) ~= 'table' or binding.edition == nil then
                error(('Use %s:%s(...) instead of %s.%s(...)'):format(kind, name, kind, name), 2)
            end
            local router = binding.edition.router
            if is_hooked and router then
                local handler, bucket = crud.handler_of(a, b)
                if handler then
                    return handler(router, name, b, c, bucket, binding.target, method)
                end
            end
            if binding.edition.is_outdated then
                return nil, errors.new('OBJECT_IS_OUTDATED')
            elseif host.catch_up then
                host.catch_up()
            end
            return method(binding.target, object, a, b, c)
        end
    end
    -- What applications add to one object's `__index` is there for all, in later configs too.
    local added = reload.keep('compat.added_to_' .. kind, {})
    return function(object, target, edition, text)
        local function show()
            return (edition.is_outdated and '(outdated) ' or '') .. text()
        end
        local function look_up(_, key)
            if fields[key] then
                return fields[key](target, object, edition)
            elseif key == 'is_outdated' then
                return edition.is_outdated
            elseif added[key] ~= nil then
                return added[key]
            end
            return checked[key]
        end
        local index = setmetatable({}, { __index = look_up, __newindex = added })
        return setmetatable(
            object,
            { target = target, edition = edition, __index = index, __tostring = show }
        )
    end
end

local make_replicaset = maker('replicaset', replicaset_methods, replicaset_fields)
local make_replica = maker('replica', replica_methods, replica_fields)

---Objects for the cluster's present config, by replicaset id, and the function that outdates them.
---@param cluster vshard.Cluster
---@param router? vshard.Router Absent on a storage.
---@return table<string, table> objects, fun() outdate
return function(cluster, router)
    local config, objects = cluster.config, {}
    local edition, by_name = { config = config, router = router }, config:names_are_keys()
    local function uuid_of(id, options)
        if by_name then
            return options.uuid
        end
        return id
    end
    for id, replicaset in pairs(cluster.replicasets) do
        local options, replicas = replicaset.options, {}
        for instance_id, instance in pairs(replicaset.instances) do
            local replica = {
                id = instance_id,
                uuid = uuid_of(instance_id, instance.options),
                name = instance.options.name,
                zone = host.lower(config:instance_source(id, instance_id).zone),
            }
            replicas[instance_id] = make_replica(replica, instance, edition, function()
                return ('replica(id=%s, uri=%s)'):format(
                    replica.name or instance_id,
                    instance.options.uri.safe
                )
            end)
        end
        local object = {
            id = id,
            uuid = uuid_of(id, options),
            name = by_name and id or nil,
            weight = options.weight,
            lock = options.lock or nil,
            is_master_auto = replicaset.is_auto,
            replicas = replicas,
        }
        objects[id] = make_replicaset(object, replicaset, edition, function()
            return ('replicaset(id="%s", master=%s)'):format(
                id,
                tostring(object.master or 'missing')
            )
        end)
    end
    return objects, function()
        edition.is_outdated = true
    end
end
