-- The options that a storage gives `box.cfg`: the user's, and those that its place in the config
-- implies.

local fun = require('fun')
local host = require('vshard.host')
local uri = require('uri')

---Whether this Tarantool can read a URI, and finds these credentials in it.
---@param candidate string|number|table
---@param login? string
---@param password? string
---@return boolean
local function is_read_as(candidate, login, password)
    local is_port = type(candidate) == 'number'
    local ok, parts = pcall(uri.parse, is_port and tostring(candidate) or candidate)
    return ok
        and parts ~= nil
        and parts.login == login
        and (parts.password or '') == (password or '')
end

---An instance's URI as the config gives it, or if Tarantool would misread that, in another form.
---@param config vshard.Config
---@param replicaset_id string
---@param id string
---@return string|number|table?
local function readable_uri(config, replicaset_id, id)
    local parts = config.options.sharding[replicaset_id].instances[id].uri
    local login, password = parts.login, config.native:password(replicaset_id, id)
    local credentials = login and ('%s%s@'):format(login, password and ':' .. password or '')
    local params = parts.interface and { interface = parts.interface }
    for _, form in ipairs({
        host.lower(config:instance_source(replicaset_id, id).uri),
        (credentials or '') .. parts.address,
        { uri = parts.address, login = login, password = password, params = params },
    }) do
        if is_read_as(form, login, password) then
            return form
        end
    end
end

---@param a any
---@param b any
---@return boolean
local function is_same(a, b)
    if type(a) ~= 'table' or type(b) ~= 'table' then
        return tostring(a) == tostring(b)
    end
    for _, side in ipairs({ a, b }) do
        for key in pairs(side) do
            if not is_same(a[key], b[key]) then
                return false
            end
        end
    end
    return true
end

---@param option string
---@return any
local function running(option)
    return type(box.cfg) ~= 'function' and box.cfg[option] or nil
end

---Whether `box` has these sources already, in any order.
---@param uris any[]
---@return boolean
local function replicates_from(uris)
    local sources = running('replication')
    sources = type(sources) == 'table' and sources or { sources }
    local function is_source(wanted)
        return fun.iter(sources):any(function(source)
            return is_same(source, wanted)
        end)
    end
    return #sources == #uris and fun.iter(uris):all(is_source)
end

---Nil to leave the option alone: Tarantool reconnects at any change, even of the order.
---@param config vshard.Config
---@param replicaset_id string
---@param own_id string
---@return any[]?
local function replication(config, replicaset_id, own_id)
    local ids, uris = {}, {}
    for id, instance in pairs(config.options.sharding[replicaset_id].instances) do
        -- Tarantool lets no member follow an anonymous replica.
        ids[#ids + 1] = not instance.is_anonymous and id or nil
    end
    table.sort(ids)
    for _, id in ipairs(ids) do
        local form = readable_uri(config, replicaset_id, id)
        if not form and id ~= own_id then
            local text = 'Invalid configuration: sharding.%s.replicas.%s.uri: this Tarantool '
                .. 'cannot replicate with a login or password that has such characters'
            error(text:format(replicaset_id, id), 0)
        end
        uris[#uris + 1] = form
    end
    return not replicates_from(uris) and uris or nil
end

---Tarantool logs this option as it is given, so a password is left out unless it is there already.
---@param config vshard.Config
---@param replicaset_id string
---@param id string
---@return any
local function listen(config, replicaset_id, id)
    local given = readable_uri(config, replicaset_id, id)
    local has_password = config.native:password(replicaset_id, id) ~= nil
    if given and (not has_password or is_same(given, running('listen'))) then
        return given
    end
    local address = config.options.sharding[replicaset_id].instances[id].uri.address
    local params = type(given) == 'table' and host.lower(given.params)
    return params and { uri = address, params = params } or address
end

---@param what string
---@param actual? string
---@param expected? string
local function check_same(what, actual, expected)
    actual = host.lower(actual)
    if expected and (not actual or actual:lower() ~= expected:lower()) then
        local text = '%s mismatch: it is %s, but the config says %s'
        error(text:format(what, actual or 'not set', expected), 0)
    end
end

---Raises an error if `box` is running as another instance.
---@param config vshard.Config
---@param replicaset_id string
---@param id string
---@return table
return function(config, replicaset_id, id)
    local replicaset = config.options.sharding[replicaset_id]
    local instance, options = replicaset.instances[id], config:box_options(replicaset_id, id)
    local identity = {
        instance_uuid = options.instance_uuid or instance.uuid,
        replicaset_uuid = options.replicaset_uuid or replicaset.uuid,
        instance_name = config:names_are_keys() and not instance.is_anonymous and id or nil,
        replicaset_name = config:names_are_keys() and replicaset_id or nil,
    }
    if type(box.cfg) == 'function' then
        for key, value in pairs(identity) do
            options[key] = value
        end
    else
        local group = box.info.replicaset or box.info.cluster
        check_same('Instance UUID', box.info.uuid, identity.instance_uuid)
        check_same('Replicaset UUID', group.uuid, identity.replicaset_uuid)
        check_same('Instance name', box.info.name, identity.instance_name)
        check_same('Replicaset name', group.name, identity.replicaset_name)
    end
    if options.listen == nil then
        options.listen = listen(config, replicaset_id, id)
    end
    if options.replication == nil then
        options.replication = replication(config, replicaset_id, id)
    end
    if
        options.read_only == nil and (replicaset.master.mode == 'fixed' or instance.is_anonymous)
    then
        options.read_only = replicaset.master.id ~= id
    end
    return options
end
