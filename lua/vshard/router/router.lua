-- One router's life: its configuration, whether it takes calls, and its end.

local Cluster = require('vshard.cluster')
local Config = require('vshard.config')
local Routes = require('vshard.router.routes')
local Service = require('vshard.service')
local audit = require('vshard.router.audit')
local consts = require('vshard.consts')
local current_cfg = require('vshard.compat.current_cfg')
local discover = require('vshard.router.discovery')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local make_objects = require('vshard.compat.objects')

-- `cfg` waits this long for the masters, so that a call that must not wait can follow it.
local FIRST_CONTACT_TIME = 0.5

local NO_ROUTES = {}

---@class vshard.Router
---@field name string
---@field config vshard.Config Absent, like the next four, before `cfg` and after `stop`.
---@field cluster vshard.Cluster
---@field routes vshard.Routes
---@field discovery vshard.Service
---@field replicasets table<string, table> The public objects.
---@field current_cfg? table For other packages, like the next.
---@field total_bucket_count integer
---@field fast_routes table<integer, vshard.Replicaset|false> Empty while calls need checks.
---@field discovery_mode 'on'|'off'|'once'
---@field findings vshard.Findings
---@field is_enabled boolean
---@field slow_after number Its `slow_call_threshold`.
---@field miscount? string Why it takes no calls, if its `bucket_count` is not the cluster's.
---@field sharing? vshard.Sharing
---@field view? vshard.View The last that a scan took.
---@field viewless? vshard.Viewless
---@field functions? table<string, any> Those of lua/vshard/router/cluster.lua.
---@field master_triggers function[]
---@field private master_events table[]
---@field private is_configuring? boolean
---@field private outdate_objects? fun()
local Router = require('vshard.reload').class('Router')

-- The calls that crud's requests need, beside the public ones.
Router.read_with = require('vshard.router.pursuit').read_with
Router.write_rows = require('vshard.router.rows')

---@param name string
---@return vshard.Router
function Router.create(name)
    return setmetatable({
        name = name,
        is_enabled = true,
        total_bucket_count = 0,
        fast_routes = NO_ROUTES,
        findings = {},
        master_triggers = {},
        master_events = {},
    }, Router)
end

---@return table
function Router:__serialize()
    return { name = self.name, replicasets = self.replicasets }
end

-- For crud's scans.
Router.new_scan = require('vshard.router.scan').new

function Router:check_configured()
    if not self.config then
        error(errors.new('ROUTER_IS_DISABLED', 'router is not configured'), 0)
    end
end

function Router:check_enabled()
    self:check_configured()
    if not self.is_enabled then
        error(errors.new('ROUTER_IS_DISABLED', 'router is disabled explicitly'), 0)
    end
end

---@param bucket any
function Router:check_bucket(bucket)
    if type(bucket) ~= 'number' then
        error('Usage: call(bucket_id, ...), where bucket_id is a number', 0)
    elseif self.routes.map[bucket] == nil then
        local text = 'bucket id is out of range: found %s, expected a whole number from 1 to %d'
        error(text:format(bucket, self.config.options.bucket_count), 0)
    end
end

---@private
function Router:update_fast_routes()
    local is_open = self.config and self.is_enabled and not self.miscount
    self.fast_routes = is_open and self.routes.map or NO_ROUTES
end

---@param is_enabled boolean
function Router:set_enabled(is_enabled)
    self.is_enabled = is_enabled
    self:update_fast_routes()
end

---@param reason? string Nil to take calls again.
function Router:refuse_calls(reason)
    self.miscount = reason
    self:update_fast_routes()
end

---The error of every call, while there is one.
---@return vshard.Error?
function Router:refusal()
    return self.miscount and errors.new('INVALID_CFG', self.miscount)
end

---@param mode 'on'|'off'|'once'
function Router:set_discovery_mode(mode)
    local is_all_known = self.routes.known == self.config.options.bucket_count
    self.discovery_mode = mode
    self.discovery:set_running(mode == 'on' or (mode == 'once' and not is_all_known))
end

---@param service vshard.Service
---@return number?, string?
function Router:discovery_step(service)
    return discover(self, service)
end

---Users' triggers run in a fiber of their own, in order, so a slow one delays no failover.
---@private
function Router:run_master_triggers()
    local events = self.master_events
    while events[1] do
        for _, trigger in ipairs({ host.unpack(self.master_triggers) }) do
            local ok, err = pcall(trigger, host.unpack(events[1], 1, 3))
            if not ok then
                log.error('router %s: an on_master_change trigger failed: %s', self.name, err)
            end
        end
        table.remove(events, 1)
    end
end

---@private
---@return vshard.ClusterEvents
function Router:cluster_events()
    return {
        master_changed = function(replicaset, new, old)
            if self.master_triggers[1] then
                table.insert(self.master_events, { replicaset.id, new and new.id, old and old.id })
                if #self.master_events == 1 then
                    host.spawn('vshard.on_master_change', self.run_master_triggers, self)
                end
            end
        end,
        updated = function()
            audit.check_count(self)
            if self.routes.known < self.config.options.bucket_count then
                self.discovery:wakeup()
            end
        end,
    }
end

---@param replicaset vshard.Replicaset
---@return boolean
local function has_untried_instance(replicaset)
    for _, instance in pairs(replicaset.instances) do
        if not instance.view.is_connected and not instance.view.trouble then
            return true
        end
    end
    return false
end

---@private
function Router:await_first_contact()
    local deadline = host.clock() + FIRST_CONTACT_TIME
    for _, replicaset in pairs(self.cluster.replicasets) do
        while has_untried_instance(replicaset) do
            if not replicaset:wait(deadline) then
                return
            end
        end
    end
end

---What the cluster's status calls it, beside its host and its process. It may be empty.
---@private
---@return string
function Router:public_name()
    local instance = host.is_tarantool and type(box.cfg) == 'table' and box.cfg.instance_name
    local names = { instance or nil }
    names[#names + 1] = self.name ~= consts.STATIC_ROUTER_NAME and self.name or nil
    return table.concat(names, '/')
end

---@private
---@param config vshard.Config
function Router:apply(config)
    local options = config.options
    if host.is_tarantool and options.box_cfg_mode == 'auto' then
        box.cfg(config:box_options())
    end
    config:log_warnings()
    if not self.config then
        self.cluster = Cluster.new(self.name, config, self:cluster_events())
        self.routes = Routes.new(self.cluster, options.bucket_count)
        local fiber_name = 'vshard.discovery.' .. self.name
        self.discovery = Service.new('discovery', fiber_name, function(service)
            return self:discovery_step(service)
        end)
    end
    self.config = config
    self.current_cfg, self.total_bucket_count = current_cfg(config, true), options.bucket_count
    self.slow_after = options.slow_call_threshold
    assert(self.cluster.native:introduce(self:public_name(), config.native))
    self.cluster:configure(config)
    local routed = 0
    for _, replicaset in pairs(self.cluster.replicasets) do
        routed = routed + replicaset.bucket_count
    end
    if routed < self.routes.known then
        self.routes:clear(true)
    end

    local outdate, delay = self.outdate_objects, options.connection_outdate_delay or 0
    self.replicasets, self.outdate_objects = make_objects(self.cluster, self)
    if outdate and delay > 0 then
        host.spawn('vshard.outdate', function()
            host.sleep(math.min(delay, host.FOREVER))
            outdate()
        end)
    elseif outdate then
        outdate()
    end
    self:update_fast_routes()
    self:set_discovery_mode(options.discovery_mode)
    self.discovery:wakeup()
    self:await_first_contact()
end

---A config that is refused changes nothing.
---@param cfg table
function Router:configure(cfg)
    if self.is_configuring then
        error(errors.new('ROUTER_CFG_IS_IN_PROGRESS', self.name), 0)
    elseif host.check_support then
        host.check_support('router')
    end
    local config = Config.parse(cfg, self.config)
    self.is_configuring = true
    local ok, err = pcall(self.apply, self, config)
    self.is_configuring = false
    if not ok then
        error(err, 0)
    end
end

---Releases the connections and the background work. Calls in flight end as they would have.
function Router:shut_down()
    if self.is_configuring then
        error(errors.new('ROUTER_CFG_IS_IN_PROGRESS', self.name), 0)
    elseif self.config then
        self.discovery:stop()
        self.cluster:stop()
        self.outdate_objects()
        self.config, self.outdate_objects, self.miscount = nil, nil, nil
        self.replicasets, self.findings = {}, {}
        self.current_cfg, self.total_bucket_count = nil, 0
        self:update_fast_routes()
        if host.catch_up then
            host.catch_up()
        end
    end
end

return Router
