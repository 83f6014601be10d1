-- The options that a storage gives `box.cfg`: the user's, and those that its place in the config
-- implies.

local uri = require('uri')

---@param candidate string|table
---@param login string
---@param password? string
---@return boolean
local function is_read_as(candidate, login, password)
    local ok, parts = pcall(uri.parse, candidate)
    return ok
        and parts ~= nil
        and parts.login == login
        and (parts.password or '') == (password or '')
end

---An instance's URI in a form from which Tarantool reads the right credentials.
---@param config vshard.Config
---@param replicaset_id string
---@param id string
---@return string|table?
local function replication_uri(config, replicaset_id, id)
    local parts = config.options.sharding[replicaset_id].instances[id].uri
    local login, password = parts.login, config.native:password(replicaset_id, id)
    if not login then
        return parts.address
    end
    local text = ('%s%s@%s'):format(login, password and ':' .. password or '', parts.address)
    for _, form in ipairs({ text, { uri = parts.address, login = login, password = password } }) do
        if is_read_as(form, login, password) then
            return form
        end
    end
end

---@param config vshard.Config
---@param replicaset_id string
---@param own_id string
---@return (string|table)[]
local function replication(config, replicaset_id, own_id)
    local ids, uris = {}, {}
    for id in pairs(config.options.sharding[replicaset_id].instances) do
        table.insert(ids, id)
    end
    -- Tarantool reconnects when the order changes.
    table.sort(ids)
    for _, id in ipairs(ids) do
        local form = replication_uri(config, replicaset_id, id)
        if not form and id ~= own_id then
            local text = 'Invalid configuration: sharding.%s.replicas.%s.uri: this Tarantool '
                .. 'cannot replicate with a login or password that has such characters'
            error(text:format(replicaset_id, id), 0)
        end
        uris[#uris + 1] = form
    end
    return uris
end

---@param what string
---@param actual any
---@param expected? string
local function check_same(what, actual, expected)
    if expected and actual ~= nil and actual:lower() ~= expected:lower() then
        error(('%s mismatch: it is %s, but the config says %s'):format(what, actual, expected), 0)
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
        instance_name = config:names_are_keys() and id or nil,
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
        options.listen = instance.uri.address
    end
    if options.replication == nil then
        options.replication = replication(config, replicaset_id, id)
    end
    if options.read_only == nil and replicaset.master.mode == 'fixed' then
        options.read_only = replicaset.master.id ~= id
    end
    return options
end
