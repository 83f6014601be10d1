-- Has the cluster's `bucket_count` stored where the bootstrap did not store it: in a cluster that
-- an earlier release began, and in a replicaset that joined later.

local call = require('vshard.cluster.call')
local parallel = require('vshard.parallel')

local TIMEOUT = 2

---A master that fails is asked again after the next listing.
---@param router vshard.Router
---@param census any Of a complete listing.
return function(router, census)
    local count, lacking, total = router.config.options.bucket_count, {}, 0
    for id, replicaset in pairs(router.cluster.replicasets) do
        local view = replicaset.master and replicaset.master.view
        if not view or view.bucket_count ~= count or (view.highest_bucket or 0) > count then
            return
        end
        lacking[id], total = view.lacks_count and replicaset or nil, total + 1
    end
    if not next(lacking) then
        return
    end
    local suspects = census:suspects(0)
    if
        suspects.missing_count == 0
        and suspects.doubled_count == 0
        and suspects.highest == count
    then
        local args = { 'store_bucket_count', count, total }
        parallel(lacking, function(replicaset)
            return call.master(replicaset, call.SERVICE, args, TIMEOUT)
        end)
    end
end
