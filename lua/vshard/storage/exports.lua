-- The functions that a storage registers in `_func`, by the version of the schema. Tarantool 3
-- deploys them through this module, and so can anyone who manages access by hand.

local log = require('vshard.log')
local version = require('vshard.version')

---@class vshard.Export
---@field since_core string The first Tarantool that takes this definition.
---@field def { setuid: boolean, takes_raw_args: boolean? }

---@class vshard.CompiledExports
---@field vshard_version string
---@field core_version string
---@field funcs table<string, vshard.Export>

local PREFIX = 'vshard.storage.'

local FIRST_NAMES = [[
    call sync bucket_collect bucket_force_create bucket_force_drop bucket_recv bucket_send
    bucket_stat buckets_count buckets_discovery buckets_info rebalancer_apply_routes
    rebalancer_request_state
]]

---@param schema_version string
---@param names string
---@return { version: string, funcs: table<string, vshard.Export[]> }
local function release(schema_version, names)
    local funcs = {}
    for name in names:gmatch('%S+') do
        funcs[PREFIX .. name] = { { since_core = '1.10.0', def = { setuid = true } } }
    end
    -- Rows that pass through Lua values can change their types.
    funcs[PREFIX .. 'bucket_recv'][2] =
        { since_core = '2.10.0-beta2', def = { setuid = true, takes_raw_args = true } }
    return { version = schema_version, funcs = funcs }
end

local exports = {
    log = {
        release('0.1.15.0', FIRST_NAMES),
        release('0.1.16.0', FIRST_NAMES .. ' _call'),
        release('0.1.41.0', FIRST_NAMES .. ' _call'),
    },
}

---Chooses the definitions for the running Tarantool.
---@param entry table One of `log`.
---@return vshard.CompiledExports
function exports.compile(entry)
    local core, funcs = version.parse(_TARANTOOL), {}
    for name, choices in pairs(entry.funcs) do
        for _, choice in ipairs(choices) do
            if not funcs[name] or version.parse(choice.since_core) <= core then
                funcs[name] = choice
            end
        end
    end
    return { vshard_version = entry.version, core_version = tostring(core), funcs = funcs }
end

---A function cannot be altered, so it is made anew under its old id, and keeps its grants.
---@param tuple any
---@param def table
local function redefine(tuple, def)
    local grants = box.space._priv.index.object:select({ 'function', tuple.id })
    local opts = setmetatable(tuple.opts, { __serialize = 'map' })
    opts.takes_raw_args = def.takes_raw_args
    for _, grant in ipairs(grants) do
        box.space._priv:delete({ grant.grantee, grant.object_type, grant.object_id })
    end
    box.space._func:delete(tuple.id)
    box.space._func:insert(
        tuple:update({ { '=', 'setuid', def.setuid and 1 or 0 }, { '=', 'opts', opts } })
    )
    for _, grant in ipairs(grants) do
        box.space._priv:insert(grant)
    end
end

---Creates the functions that are missing, and corrects those that are defined otherwise.
---@param compiled vshard.CompiledExports
function exports.deploy_funcs(compiled)
    for name, export in pairs(compiled.funcs) do
        local def, tuple = export.def, box.space._func.index.name:get(name)
        if not tuple then
            box.schema.func.create(
                name,
                { setuid = def.setuid, takes_raw_args = def.takes_raw_args }
            )
        elseif
            (tuple.setuid == 1) ~= def.setuid
            or (tuple.opts.takes_raw_args or nil) ~= def.takes_raw_args
        then
            box.atomic(redefine, tuple, def)
        end
    end
end

---@param compiled vshard.CompiledExports
---@param grantee string A user or a role.
function exports.deploy_privs(compiled, grantee)
    local tuple = box.space._user.index.name:get(grantee)
    if not tuple then
        return log.error('there is no user or role %s to grant the functions to', grantee)
    end
    for name in pairs(compiled.funcs) do
        box.schema[tuple.type].grant(grantee, 'execute', 'function', name, { if_not_exists = true })
    end
end

return exports
