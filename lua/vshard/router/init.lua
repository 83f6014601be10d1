-- `vshard.router`: the routers of this process, and the static one's methods as functions.

require('vshard.release_check').before('vshard.router')

local loads = require('vshard.reload').begin('router')

local Router = require('vshard.router.router')
local api = require('vshard.router.api')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local reload = require('vshard.reload')

---Other packages read `routers` and `static_router`.
---@type { routers: table<string, vshard.Router>, static_router: vshard.Router? }
local internal = reload.keep('router.internal', { routers = {} })

-- It exists before its first `cfg`, to take triggers and to refuse calls properly.
local static = reload.keep('router.static', Router.create(consts.STATIC_ROUTER_NAME))

local module = reload.keep('router.module', {})
module.internal = internal

---@param router vshard.Router
---@param is_listed boolean
local function list(router, is_listed)
    internal.routers[router.name] = is_listed and router or nil
    if router == static then
        internal.static_router = is_listed and router or nil
        module.static = internal.static_router
    end
end

local methods = {}
for name, method in pairs(api) do
    methods[name] = method
end

---@param router vshard.Router
---@param cfg table
function methods.cfg(router, cfg)
    if (internal.routers[router.name] or router) ~= router then
        error(errors.new('ROUTER_ALREADY_EXISTS', router.name), 0)
    end
    -- The name is taken before `cfg` can yield.
    internal.routers[router.name] = router
    local ok, err = pcall(api.cfg, router, cfg)
    list(router, router.config ~= nil or errors.name_of(err) == 'ROUTER_CFG_IS_IN_PROGRESS')
    if not ok then
        error(err, 0)
    end
end

---Releases the router's connections, tasks and name. A later `cfg` starts it again.
---@param router vshard.Router
function methods.stop(router)
    router:shut_down()
    if internal.routers[router.name] == router then
        list(router, false)
    end
end

for name, method in pairs(methods) do
    Router[name] = function(router, a, b, c, d, e)
        if getmetatable(router) ~= Router then
            error(('Use router:%s(...) instead of router.%s(...)'):format(name, name), 2)
        end
        return method(router, a, b, c, d, e)
    end
    module[name] = function(a, b, c, d, e)
        return method(static, a, b, c, d, e)
    end
end

---One more router, with its own config. Raises an error if that is bad.
---@param name string
---@param cfg table
---@return vshard.Router?, vshard.Error?
function module.new(name, cfg)
    if type(name) ~= 'string' or type(cfg) ~= 'table' then
        error('Usage: vshard.router.new(name, cfg)', 2)
    elseif internal.routers[name] then
        return nil, errors.new('ROUTER_ALREADY_EXISTS', name)
    end
    local router = name == static.name and static or Router.create(name)
    methods.cfg(router, cfg)
    return router
end

---How many times the module has been reloaded.
---@return integer
function module.module_version()
    return loads.version
end

return module
