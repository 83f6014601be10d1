-- Refusals that callers tell apart by name, from our storages and from upstream's.

local Cluster = require('harness.cluster')
local t = require('harness.test')
local transfers = require('harness.transfers')

for _, kind in ipairs({ 'ours', 'upstream' }) do
    t.test(('a bucket that has left is locked while it is read (%s)'):format(kind), function()
        local config = { rebalancer_mode = 'off' }
        local cluster = Cluster.start({ replicasets = { 1, 1 }, kind = kind, config = config })
        local function refusal(name, ...)
            return select(2, cluster.a1:call('vshard.storage.' .. name, ...)).name
        end
        t.ok(cluster.a1:call('vshard.storage.bucket_refro', 1))
        transfers.must_send(cluster.a1, 1, cluster.b)
        t.eq(refusal('bucket_refro', 1), 'BUCKET_IS_LOCKED')
        t.eq(refusal('bucket_ref', 1, 'read'), 'BUCKET_IS_LOCKED')
        t.eq(refusal('call', 1, 'read', 'app.echo', {}), 'BUCKET_IS_LOCKED')
        t.eq(refusal('bucket_stat', 1), 'WRONG_BUCKET')
        t.eq(refusal('bucket_collect', 1), 'WRONG_BUCKET')
        t.eq(cluster.router:call('vshard.router.callro', 1, 'app.echo', { 7 }, { timeout = 30 }), 7)
        t.ok(cluster.a1:call('vshard.storage.bucket_unrefro', 1))
        transfers.wait_holding(cluster.a1, 1, 'absent', 0)
        -- Upstream forgets the lock only once the record's deletion has committed.
        t.wait('the lock to go', function()
            return refusal('bucket_refro', 1) == 'WRONG_BUCKET'
        end)
    end)

    t.test(("a replica refuses a master's commands, however wrong (%s)"):format(kind), function()
        local replica = Cluster.start({ replicasets = { 2 }, kind = kind }).a2
        local commands = { 'recovery_bucket_stat', 'bucket_recv', 'rebalancer_apply_routes' }
        for _, name in ipairs(commands) do
            transfers.refused('NON_MASTER', replica:call('vshard.storage._call', name, 'wrong'))
        end
        for _, name in ipairs({ 'bucket_recv', 'rebalancer_apply_routes' }) do
            transfers.refused('NON_MASTER', replica:call('vshard.storage.' .. name, 'wrong'))
        end
    end)
end
