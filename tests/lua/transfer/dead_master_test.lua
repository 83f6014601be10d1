-- A master dies during a transfer and stays dead. The survivors settle the transfer, and when it
-- returns with changes that nobody had seen, there is still one owner. KILLS=100 is the full run.

local Cluster = require('harness.cluster')
local clock = require('clock')
local fiber = require('fiber')
local probe = require('harness.probe')
local shared = require('harness.shared')
local t = require('harness.test')
local transfers = require('harness.transfers')

local KILLS = tonumber(os.getenv('KILLS')) or 4
local LOCKED_ROWS, LIVE_ROWS = 1500, 2500

local cluster = shared(function()
    return Cluster.start({ config = { rebalancer_mode = 'off', bucket_count = 100 } })
end)

local function other(node)
    return node == node.replicaset[1] and node.replicaset[2] or node.replicaset[1]
end

local function wait_ready(group)
    for _, replicaset in ipairs(group.replicasets) do
        t.wait(replicaset.name .. ' to be ready', function()
            local master = transfers.master(replicaset)
            local info = master:call('vshard.storage.info').bucket
            t.eq(info.total, info.active)
            return master:call('vshard.storage.rebalancer_request_state')
        end)
    end
    group:sync()
end

-- The rows that one `map_callrw` sees, and how many buckets took a write just before.
local function census(router)
    return router:exec(function()
        local total = vshard.router.bucket_count()
        for bucket = 1, total do
            local ok, err = vshard.router.callrw(bucket, 'app.whoami', {}, { timeout = 30 })
            assert(ok, ('bucket %d: %s'):format(bucket, tostring(err)))
        end
        local counts, err = vshard.router.map_callrw('box.space.kv:len', {}, { timeout = 30 })
        local rows = 0
        for _, count in pairs(counts or error(tostring(err))) do
            rows = rows + count[1]
        end
        return rows
    end)
end

-- Who is killed, at which change, and who must own the bucket while it is dead. A change that is
-- trapped 'after' its commit may or may not have reached the replica; with `hides`, it has not.
local POINTS = {
    { 'a', 'readonly', 'after', 'a' },
    { 'a', 'sending', 'after', 'a', hides = true },
    { 'a', 'sent', 'before', 'b' },
    { 'a', 'sent', 'after', 'b', hides = true },
    { 'a', 'garbage', 'after', 'b', hides = true },
    { 'b', 'receiving', 'after', 'a', hides = true },
    { 'b', 'rows', 'after', 'a' },
    { 'b', 'active', 'before', 'b' },
    { 'b', 'active', 'after', 'b', hides = true },
}

-- Has a replica refuse that change, as if it had never arrived. Returns what undoes this.
local function hide(replica, id, status)
    replica:exec(function(bucket, name)
        app.hider = box.space._bucket:on_replace(function(_, new)
            if new and new.id == bucket and new.status == name then
                assert(box.session.type() ~= 'applier', 'it did not arrive')
            end
        end)
    end, id, status)
    return function()
        replica:exec(function()
            box.space._bucket:on_replace(nil, app.hider)
        end)
        transfers.cut_off(replica)()
    end
end

local bucket, total = 0, 0

local function die_at(point, rows)
    bucket, total = bucket + 1, total + rows
    local source, victim = transfers.master(cluster().a), transfers.master(cluster()[point[1]])
    transfers.fill(source, bucket, rows)
    wait_ready(cluster())
    local reveal = point.hides and hide(other(victim), bucket, point[2])
    transfers.trap(victim, bucket, point[2], point[3])
    local is_killed = false
    local sent = probe.background(function()
        -- A connection to the last victim may not be back yet.
        repeat
            local ok, is_sent = pcall(transfers.send, source, bucket, cluster().b)
        until is_killed or not ok or is_sent
    end)
    transfers.wait_trapped(victim)
    is_killed = true
    victim:kill()
    sent()
    cluster():set_writable(other(victim), true)
    -- A write that is sent before the router has seen the connection close fails as a lost one.
    probe.wait_master(cluster().router, other(victim))

    t.eq(census(cluster().router), total)
    t.eq(probe.writer(cluster().router, bucket), transfers.master(cluster()[point[4]]).name)
    t.ok(probe.call(cluster().router, 'callrw', bucket, 'app.put', { bucket, bucket, 'meanwhile' }))
    total = total + 1

    if reveal then
        reveal()
    end
    cluster():start_storage(victim, false)
    t.eq(transfers.wait_one_owner(cluster(), bucket, rows + 1), point[4])
    cluster():sync()
    -- The hidden change may have only just arrived, and the master then writes over it.
    t.wait('the records to agree', function()
        t.eq(
            victim:call('vshard.storage.buckets_info'),
            other(victim):call('vshard.storage.buckets_info')
        )
        return true
    end)
    t.eq(census(cluster().router), total)
end

for _, point in ipairs(POINTS) do
    local who = point[1] == 'a' and 'source' or 'destination'
    for kind, rows in pairs({ locked = LOCKED_ROWS, live = LIVE_ROWS }) do
        local name = "the %s of a %s copy dies %s '%s' is written, and no call waits for it"
        t.test(name:format(who, kind, point[3], point[2]), function()
            die_at(point, rows)
        end)
    end
end

t.test('records that crossed become equal though the former master leads again', function()
    local pair = Cluster.start({ config = { rebalancer_mode = 'off' } })
    wait_ready(pair)
    local reveal = hide(pair.a2, 1, 'sending')
    transfers.trap(pair.a1, 1, 'sending', 'after')
    local sent = probe.background(function()
        pcall(transfers.send, pair.a1, 1, pair.b)
    end)
    transfers.wait_trapped(pair.a1)
    pair.a1:kill()
    sent()
    pair:set_writable(pair.a2, true)
    t.eq(probe.writer(pair.router, 1), 'a2')
    pair:set_writable(pair.a2, false)
    reveal()
    pair:start_storage(pair.a1, false)
    pair:sync()
    t.eq(transfers.holding(pair.a2, 1)[1], 'sending')

    pair:set_writable(pair.a1, true)
    t.eq(transfers.wait_one_owner(pair, 1, 0), 'a')
end)

t.test(
    'a dead replica keeps no sent bucket from being emptied, nor map_callrw from working',
    function()
        local pair = Cluster.start({ config = { rebalancer_mode = 'off' } })
        transfers.fill(pair.a1, 1, 10)
        t.ok(pair.a1:call('vshard.storage.bucket_refro', 1))
        transfers.must_send(pair.a1, 1, pair.b)
        pair.a2:kill()
        pair.b2:kill()
        t.ok(pair.a1:call('vshard.storage.bucket_unrefro', 1))
        t.eq(census(pair.router), 10)
        t.eq(transfers.holding(pair.a1, 1), { 'garbage', 0 })
        pair:start_storage(pair.a2)
        pair:start_storage(pair.b2)
        t.eq(transfers.wait_one_owner(pair, 1, 10), 'b')
    end
)

t.test(
    'with both masters dead after the seal, the bucket stays locked until one is back',
    function()
        local pair = Cluster.start({ config = { rebalancer_mode = 'off' } })
        transfers.fill(pair.a1, 1, 10)
        wait_ready(pair)
        transfers.trap(pair.a1, 1, 'sent', 'before')
        local sent = probe.background(function()
            pcall(transfers.send, pair.a1, 1, pair.b)
        end)
        transfers.wait_trapped(pair.a1)
        pair.b1:kill()
        pair.a1:kill()
        sent()
        pair:set_writable(pair.a2, true)
        pair:set_writable(pair.b2, true)
        t.wait('the reason', function()
            local services = pair.a2:call('vshard.storage.info', { with_services = true }).services
            return services.recovery.error:find('cannot tell how its transfer ended', 1, true)
        end)
        t.eq(probe.write_error(pair.router, 1).name, 'TRANSFER_IS_IN_PROGRESS')
        pair:start_storage(pair.a1)
        pair:start_storage(pair.b1)
        t.eq(transfers.wait_one_owner(pair, 1, 10), 'a')
    end
)

t.test("a frozen source's destination gives it up, and map_callrw has its turn there", function()
    local config = { rebalancer_mode = 'off', failover_ping_timeout = 1 }
    local pair = Cluster.start({ replicasets = { 1, 1 }, config = config })
    transfers.fill(pair.a1, 1, 10)
    transfers.trap(pair.a1, 1, 'sending', 'after')
    local sent = probe.background(function()
        return transfers.send(pair.a1, 1, pair.b)
    end)
    transfers.wait_trapped(pair.a1)
    -- The source announced waits of minutes.
    local options = { bucket_ids = { 30 }, timeout = 15 }
    t.ok(probe.call(pair.router, 'map_callrw', 'app.whoami', {}, options))
    pair.a1:thaw()
    transfers.refused('the destination has given it up', sent())
    t.eq(transfers.wait_one_owner(pair, 1, 10), 'a')
end)

t.test('a source that waits for longer than that, and is alive, is not given up', function()
    local config = { rebalancer_mode = 'off', failover_ping_timeout = 1 }
    local pair = Cluster.start({ replicasets = { 1, 1 }, config = config })
    pair.a1:exec(function()
        assert(vshard.storage.bucket_refrw(1))
        require('fiber').create(function()
            require('fiber').sleep(2)
            vshard.storage.bucket_unrefrw(1)
        end)
    end)
    t.eq({ transfers.send(pair.a1, 1, pair.b) }, { true })
end)

t.test(
    'masters that are killed at random in a rebalancing hold up no call and lose no row',
    function()
        math.randomseed(tonumber(os.getenv('SEED')) or 1)
        local group = Cluster.start({ config = { bucket_count = 40, rebalancer_max_sending = 3 } })
        local rows, waits, cut_short = 0, {}, 0
        for id = 1, 40 do
            local count = id % 4 == 0 and LIVE_ROWS or 200
            transfers.fill(id <= 20 and group.a1 or group.b1, id, count)
            rows = rows + count
        end
        wait_ready(group)
        for kill = 1, KILLS do
            local from, to = group.replicasets[kill % 2 + 1], group.replicasets[2 - kill % 2]
            local victim = transfers.master(math.random(2) == 1 and from or to)
            from.config.weight, to.config.weight = 1, 3
            group:apply()
            t.wait('a transfer', function()
                return transfers.master(from):call('vshard.storage.rebalancing_is_in_progress')
            end)
            fiber.sleep(math.random() * 0.1)
            victim:kill()
            local info = other(victim):call('vshard.storage.info').bucket
            cut_short = cut_short + (info.total > info.active and 1 or 0)
            group:set_writable(other(victim), true)
            local promoted_at = clock.monotonic()
            t.eq(census(group.router), rows)
            waits[kill] = clock.monotonic() - promoted_at
            group:start_storage(victim, false)
            transfers.wait_counts(group, { [from.name] = 10, [to.name] = 30 })
            wait_ready(group)
        end
        t.eq(transfers.census(group), { row = rows })
        table.sort(waits)
        local text =
            '        %d kills, %d amid a transfer; all served after %.2f s (median), %.2f s at most'
        print(text:format(KILLS, cut_short, waits[math.ceil(KILLS / 2)], waits[KILLS]))
    end
)
