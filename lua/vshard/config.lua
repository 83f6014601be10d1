-- A config that the native module has checked, together with the table that it came from.

local declarative = require('vshard.declarative')
local host = require('vshard.host')
local log = require('vshard.log')
local native = require('vshard.native')

---@class vshard.InstanceOptions
---@field uri { address: string, login: string?, interface: string?, safe: string }
---@field uuid? string
---@field name? string
---@field is_anonymous boolean

---@class vshard.ReplicasetOptions
---@field instances table<string, vshard.InstanceOptions>
---@field master { mode: 'auto'|'fixed', id: string? }
---@field uuid? string
---@field weight number
---@field lock boolean

---Root options under their own names, with defaults filled in. It holds no password.
---@class vshard.Options
---@field sharding table<string, vshard.ReplicasetOptions>
---@field [string] any

---@class vshard.Config
---@field native any
---@field options vshard.Options
---@field warnings string[]
---@field box_keys string[]
---@field instance_box_keys table<string, string[]>
---@field source fun(): table A copy of what the user gave. In a function, it is never printed.
local Config = require('vshard.reload').class('Config')

---Copies a table that is known to be finite, with every key as the parser read it.
---@param value any
---@return any
local function copy(value)
    if type(value) ~= 'table' then
        return value
    end
    local result = {}
    for key, item in pairs(value) do
        result[key] = copy(item)
    end
    return result
end

---Raises one message that lists every problem.
---@param cfg any
---@param running? vshard.Config The config that this one is to replace.
---@return vshard.Config
function Config.parse(cfg, running)
    cfg = declarative.complete(cfg)
    local config, problems = native.parse_config(cfg, host.lower, running and running.native)
    if not config then
        error(problems, 0)
    end
    local source = copy(cfg)
    config.source = function()
        return source
    end
    return setmetatable(config, Config)
end

function Config:log_warnings()
    for _, warning in ipairs(self.warnings) do
        log.warn('config: %s', warning)
    end
end

---What the user gave, for someone who may change it.
---@return table
function Config:copy_source()
    return copy(self.source())
end

---An instance's table as the user wrote it.
---@param replicaset_id string
---@param instance_id string
---@return table
function Config:instance_source(replicaset_id, instance_id)
    local sharding = self.source().sharding
    local replicas = (sharding[replicaset_id] or sharding[tonumber(replicaset_id)]).replicas
    return replicas[instance_id] or replicas[tonumber(instance_id)]
end

---The options that belong to `box.cfg`: those of the root, then those of one instance.
---@param replicaset_id? string
---@param instance_id? string
---@return table
function Config:box_options(replicaset_id, instance_id)
    local options = {}
    for _, key in ipairs(self.box_keys) do
        options[key] = self.source()[key]
    end
    if replicaset_id and instance_id then
        for _, key in ipairs(self.instance_box_keys[instance_id] or {}) do
            options[key] = self:instance_source(replicaset_id, instance_id)[key]
        end
    end
    return options
end

---@return boolean
function Config:names_are_keys()
    return self.options.identification_mode == 'name_as_key'
end

return Config
