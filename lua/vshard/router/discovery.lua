-- The step of the router's discovery service: it lists every replicaset's buckets, fills in the
-- routes, and has the listing audited.

local audit = require('vshard.router.audit')
local call = require('vshard.cluster.call')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local parallel = require('vshard.parallel')
local store_count = require('vshard.router.store_count')

local PAGE_TIMEOUT = 2
-- Once all is known, listings only notice moves that no call has run into. They are this far
-- apart, or further in a cluster so large that they would list more buckets a second than this.
local IDLE_PAUSE = 10
local IDLE_BUCKETS_PER_SECOND = 10000

---@param router vshard.Router
---@param replicaset vshard.Replicaset
---@param census any
---@return true?, vshard.Error?
local function list_buckets(router, replicaset, census)
    local routes, from = router.routes, 1
    while from do
        local request = {
            func = 'vshard.storage.buckets_discovery',
            args = { { from = from, is_introduced = true } },
            deadline = host.clock() + PAGE_TIMEOUT,
            attempt_timeout = #replicaset.readers > 1 and PAGE_TIMEOUT / 2 or nil,
            prefers_master = true,
        }
        local page, err = call.ask(replicaset, request)
        if not (page and routes:await_monitor(request)) then
            return nil, err or errors.timeout()
        end
        for _, bucket in ipairs(page.buckets) do
            routes:set(bucket, replicaset)
        end
        census:add(page.buckets)
        local next_from = host.lower(page.next_from)
        from = next_from and next_from > from and next_from
    end
    return true
end

---@param router vshard.Router
---@param service vshard.Service
---@return number? pause, string? problem
return function(router, service)
    local cluster, count = router.cluster, router.config.options.bucket_count
    local census, config = native.census(count), cluster.config
    service.activity = 'listing buckets'
    local _, failures = parallel(cluster.replicasets, function(replicaset)
        return list_buckets(router, replicaset, census)
    end)
    local id, err = next(failures)
    if id then
        return nil, ('replicaset %s: %s'):format(id, errors.describe(err))
    elseif cluster.config ~= config or cluster.is_stopped then
        return 0
    end
    service.activity = 'checking owners'
    local is_sound = audit.check_owners(router, census)
    if router.routes.known < count or not is_sound then
        return nil
    elseif cluster.config == config and not cluster.is_stopped then
        store_count(router, census)
    end
    if router.discovery_mode == 'once' then
        service:stop()
    end
    return math.max(IDLE_PAUSE, count / IDLE_BUCKETS_PER_SECOND)
end
