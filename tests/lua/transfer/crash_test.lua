-- The source or the destination dies at each step of a transfer, and one owner has all the rows.

local Cluster = require('harness.cluster')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local ROWS = 2500

local cluster = shared(function()
    return Cluster.start({ config = { rebalancer_mode = 'off', bucket_count = 100 } })
end)

-- Who is killed, at which change, and which replicaset must own the bucket in the end. With
-- `goes_on`, a replica that takes over finishes the transfer instead.
local POINTS = {
    { 'a', 'readonly', 'before', 'a' },
    { 'a', 'readonly', 'after', 'a' },
    { 'a', 'sending', 'after', 'a' },
    { 'a', 'sent', 'before', 'a', goes_on = true },
    { 'a', 'sent', 'after', 'b' },
    { 'a', 'garbage', 'after', 'b' },
    { 'a', 'absent', 'before', 'b' },
    { 'b', 'receiving', 'before', 'a' },
    { 'b', 'receiving', 'after', 'a' },
    { 'b', 'rows', 'after', 'a' },
    { 'b', 'active', 'before', 'b' },
    { 'b', 'active', 'after', 'b' },
}

local bucket = 0

local function crash(point, fails_over)
    bucket = bucket + 1
    local source, victim = transfers.master(cluster().a), transfers.master(cluster()[point[1]])
    transfers.fill(source, bucket, ROWS)
    for _, master in ipairs({ source, transfers.master(cluster().b) }) do
        t.wait(master.name .. ' to catch up', function()
            master:call('vshard.storage.master_sync_wakeup')
            return master:call('vshard.storage.rebalancer_request_state')
        end)
    end
    cluster():sync()
    transfers.trap(victim, bucket, point[2], point[3])
    local sent = probe.background(function()
        -- A connection to the last victim may not be back yet.
        for _ = 1, 100 do
            local ok, is_sent = pcall(transfers.send, source, bucket, cluster().b)
            if not ok or is_sent or not victim:is_running() or victim.was_trapped then
                return
            end
        end
    end)
    transfers.wait_trapped(victim)
    victim.was_trapped = true
    victim:kill()
    sent()
    victim.was_trapped = nil
    if fails_over then
        local group = victim.replicaset
        cluster():set_writable(victim == group[1] and group[2] or group[1], true)
    end
    local owner = fails_over and point.goes_on and 'b' or point[4]
    if owner ~= point[4] then
        transfers.wait_holding(transfers.master(cluster().b), bucket, 'active', ROWS)
    end
    cluster():start_storage(victim, not fails_over)
    t.eq(transfers.wait_one_owner(cluster(), bucket, ROWS), owner)
    t.eq(probe.writer(cluster().router, bucket), transfers.master(cluster()[owner]).name)
end

for _, point in ipairs(POINTS) do
    local who = point[1] == 'a' and 'source' or 'destination'
    local moment = ("%s '%s' is written"):format(point[3], point[2])
    t.test(('the %s dies %s, and restarts'):format(who, moment), function()
        crash(point, false)
    end)
    t.test(('the %s dies %s, and its replica takes over'):format(who, moment), function()
        crash(point, true)
    end)
end
