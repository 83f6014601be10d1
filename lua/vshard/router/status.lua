-- `cluster_status()`: asks every instance afresh. The verdicts come from src/status.

local errors = require('vshard.error')
local host = require('vshard.host')

local DEFAULT_TIMEOUT = 2
local USAGE = 'Usage: cluster_status([{timeout = seconds above 0}])'

---@class vshard.StatusAlert
---@field name string
---@field severity 'warning'|'critical'
---@field message string
---@field advice string What to do next.
---@field replicaset? string
---@field instances string[]

---@alias vshard.Memory { used: integer, limit: integer } Memtx's, in bytes.

---@class vshard.InstanceStatus
---@field name string
---@field uri string Without the password.
---@field role 'master'|'replica'|'unknown'
---@field is_anonymous boolean
---@field health 'ok'|'behind'|'down'
---@field cause? { kind: string, text: string } Why it is down.
---@field lag? number
---@field memory? vshard.Memory
---@field version? string Absent for upstream's storages.

---@class vshard.ReplicasetStatus
---@field master? string
---@field weight number
---@field lock boolean
---@field buckets? integer
---@field ideal? integer
---@field bucket_states? table<string, integer>
---@field bytes? integer
---@field ideal_bytes? integer
---@field memory? vshard.Memory Of the instance with the least room.
---@field removal? { is_safe: boolean, reason: string } Present where the weight is 0.
---@field instances table<string, vshard.InstanceStatus>

---@class vshard.RouterStatus
---@field host string
---@field name? string
---@field pid? integer Absent, like the next two, for upstream's routers and those before 0.3.
---@field version? string
---@field config_differs? boolean

---@alias vshard.Volume { buckets: number, rows: number, bytes: number }

---@class vshard.RebalancingProgress
---@field buckets_left integer
---@field moved? vshard.Volume
---@field per_second? vshard.Volume
---@field seconds_left? number

---@class vshard.RebalancerStatus: vshard.Placement
---@field running_on string[]
---@field state 'balanced'|'moving'|'blocked'|'unknown'
---@field moves { from: string, to: string, count: integer }[]
---@field progress? vshard.RebalancingProgress
---@field blockers string[]
---@field awaits_sizes_of? string[]
---@field keeps_manual_moves? true

---@class vshard.ClusterStatus
---@field bucket_count integer
---@field replicasets table<string, vshard.ReplicasetStatus>
---@field routers vshard.RouterStatus[]
---@field rebalancer vshard.RebalancerStatus
---@field alerts vshard.StatusAlert[]

---An instance that does not answer within the timeout is shown as down, with the cause.
---@param router vshard.Router
---@param opts? { timeout: number? }
---@return vshard.ClusterStatus?, vshard.Error?
return function(router, opts)
    router:check_configured()
    opts = host.lower(opts) or {}
    local timeout = type(opts) == 'table' and (host.lower(opts.timeout) or DEFAULT_TIMEOUT)
    if type(timeout) ~= 'number' or timeout ~= timeout or timeout <= 0 then
        error(USAGE, 0)
    end
    local status, reason = router.cluster:survey(math.min(timeout, host.FOREVER))
    if not status then
        return nil, errors.new('ROUTER_IS_DISABLED', reason)
    end
    return status
end
