-- All that the module takes from Tarantool beyond its documented API. A release may drop any of
-- it, so each part is declared here with who needs it, and `cfg` refuses to go on without one.
--
-- Every part has been run on those of 2.6.0, 2.11.5, 3.6.4 and 3.8.0 that need it. Its comment
-- names the releases in whose source it was found. The C functions that Lua and Rust call are all
-- in module.h. The `vshard` command runs src/cli/file/declarative/judge.lua in a process that
-- cannot load this file, so that script has its own list.

local ffi = require('ffi')

---@alias vshard.Role 'router'|'storage'

local ROUTER, STORAGE = { router = true }, { storage = true }
local BOTH = { router = true, storage = true }

---@type { name: string, roles: table<vshard.Role, true> }[]
local absent = {}

local private = {}

---@param names string
---@param user string
---@return string
local function complaint(names, user)
    local text = 'Tarantool %s lacks %s, which %s needs. '
        .. 'Run a Tarantool that this release of vshard supports, or upgrade vshard'
    return text:format(_TARANTOOL, names, user)
end

---@param name string
---@return function
local function stand_in(name)
    return function()
        error(complaint(name, 'vshard'), 0)
    end
end

---What `find` gives. If it gives nothing, the module still loads: the part is noted for `check`,
---and a function that raises the same error takes its place.
---@param name string
---@param roles table<vshard.Role, true>
---@param find fun(): any
---@return any part, boolean is_found
local function need(name, roles, find)
    local ok, part = pcall(find)
    if ok and part then
        return part, true
    end
    table.insert(absent, { name = name, roles = roles })
    return stand_in(name), false
end

-- Before `box.cfg`, old releases keep a part of this table only in the module of that name.
local internal = package.loaded['box.internal'] or rawget(box, 'internal')

---Finds a function by its name, as a call over the network does. From 2.6.0 to 3.8.0.
---@type fun(name: string): function, any
private.find_function = need('box.internal.call_loadproc', STORAGE, function()
    return internal.call_loadproc
end)

---What `box.iproto.export` has been given, by name. From 3.7.0, like that function, to 3.8.0.
---@type table<string, function>
private.exported = {}
if (rawget(box, 'iproto') or {}).export then
    private.exported = need('box.internal.func_registry', STORAGE, function()
        return internal.func_registry
    end)
end

---Waits until the log has the writes that were sent to it. Where Tarantool has no such barrier,
---setting this option to the value that it has is one: it is a round trip to the log's thread, by
---the queue that writes take. From 2.6.0 to 3.1.2; 3.2.4 has the barrier.
---@type fun()
private.flush_log = box.ctl.wal_sync
    or need('box.internal.cfg_set_checkpoint_wal_threshold', STORAGE, function()
        return internal.cfg_set_checkpoint_wal_threshold
    end)

if box.tuple.format then
    ---Makes a tuple of a format. `box.tuple.new` takes none under
    ---`compat.box_tuple_new_vararg = 'old'`, and this always does. From 3.0.0 to 3.8.0.
    ---@type fun(fields: any[], format: any): any
    private.new_tuple = need('box.internal.tuple.new', BOTH, function()
        return box.internal.tuple.new
    end)
end

---The encoder whose bytes upstream hashes for `mpcrc32`. From 2.6.0 to 3.8.0.
private.encode_key, private.can_encode_keys = need('the module msgpackffi', ROUTER, function()
    return require('msgpackffi').encode
end)

local TRIGGERS = 'the module internal.trigger'
local new_triggers, has_triggers = need(TRIGGERS, STORAGE, function()
    return require('internal.trigger').new
end)

---A list of triggers that is called as `space:on_replace` is, and has the method `run`. From 2.6.0
---to 3.8.0.
---@param name string
---@return any
function private.new_triggers(name)
    return has_triggers and new_triggers(name) or stand_in(TRIGGERS)
end

local Error = ffi.typeof('struct error')
need('errors of the C type "struct error"', BOTH, function()
    return ffi.istype(Error, box.error.new(box.error.TIMEOUT))
end)

---From 2.6.0 to 3.8.0.
---@param value any
---@return boolean
function private.is_box_error(value)
    return type(value) == 'cdata' and ffi.istype(Error, value)
end

---The fiber that serves a `net.box` connection. From 2.10.8 to 3.8.0; 2.10.0 shows none, so
---nothing relies on it.
---@param conn any
---@return any?
function private.worker_of(conn)
    return conn._fiber
end

---Before Tarantool 3, a module named `config` is the application's own.
local HAS_CONFIG = tonumber(_TARANTOOL:match('^%d+')) >= 3

---Tarantool's module `config`, if this process was started from a cluster config.
---@return any?
local function running_config()
    local config = HAS_CONFIG and package.loaded.config
    if type(config) ~= 'table' then
        return nil
    elseif rawget(config, '_configdata') then
        return config
    end
    local ok, info = pcall(config.info, config)
    return ok and info.status ~= 'uninitialized' and config or nil
end

---@class vshard.ClusterConfig
---@field get fun(path: string): any An option of this instance.
---@field sharding fun(): table What Tarantool passes to `cfg`.
---@field whole table The cluster config itself.

---The cluster config that Tarantool has read last, also while it is being applied. Nil in a
---process that has none. From 3.0.0 to 3.8.0.
---@return vshard.ClusterConfig?
function private.cluster_config()
    local data = (running_config() or {})._configdata
    if not data then
        return nil
    end
    return {
        get = function(path)
            return data:get(path)
        end,
        sharding = function()
            return data:sharding()
        end,
        whole = data._cconfig,
    }
end

---Reads the cluster config from its sources, as a reload would, and applies nothing. From 3.0.0 to
---3.8.0.
---@return table own, table whole This instance's options, and the cluster config.
function private.reread_cluster_config()
    return running_config():_collect({ sync_source = 'all' })
end

---The absent parts of `config`, which has them only once it has read a cluster config.
---@param role vshard.Role
---@return string[]
local function absent_from_config(role)
    local config, names = running_config(), {}
    if not config then
        return names
    elseif role == 'storage' and not config._collect then
        table.insert(names, 'config:_collect')
    end
    local data = config._configdata
    if not data then
        table.insert(names, 'config._configdata')
    end
    for _, field in ipairs(data and { 'get', 'sharding', '_cconfig' } or {}) do
        if not data[field] then
            table.insert(names, 'config._configdata.' .. field)
        end
    end
    return names
end

---Raises an error that names every part which the role needs and this Tarantool lacks.
---@param role vshard.Role
function private.check(role)
    local names = absent_from_config(role)
    for _, part in ipairs(absent) do
        if part.roles[role] then
            table.insert(names, part.name)
        end
    end
    if names[1] then
        error(complaint(table.concat(names, ' and '), 'a ' .. role), 0)
    end
end

return private
