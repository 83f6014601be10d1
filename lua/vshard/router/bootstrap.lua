-- `vshard.router.bootstrap`. The protocol is in src/storage/bootstrap.

local driver = require('vshard.driver')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local native = require('vshard.native')

local DEFAULT_TIMEOUT = 10

---@param router vshard.Router
---@param opts? { timeout: number?, if_not_bootstrapped: boolean? } The timeout is for each request.
---@return true?, vshard.Error?
return function(router, opts)
    opts = host.lower(opts) or {}
    local timeout = type(opts) == 'table' and (host.lower(opts.timeout) or DEFAULT_TIMEOUT)
    if type(timeout) ~= 'number' then
        error('Usage: vshard.router.bootstrap({timeout = seconds, if_not_bootstrapped = flag})', 0)
    end
    local functions, objection = router.cluster.network, router.findings.miscount or nil
    local plan, err =
        driver.finish(native.bootstrap(functions, router.config.native, timeout, objection))
    if opts.if_not_bootstrapped == true and errors.name_of(err) == 'NON_EMPTY' then
        return true
    elseif err then
        return nil, errors.make(err)
    end
    -- There is no plan if an earlier call began the work: its buckets may have moved since.
    for _, share in ipairs(plan or {}) do
        for bucket = share[2], share[2] + share[3] - 1 do
            router.routes:set(bucket, router.cluster.replicasets[share[1]])
        end
    end
    router.discovery:wakeup()
    log.info('router %s has created the buckets', router.name)
    return true
end
