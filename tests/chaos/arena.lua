-- A cluster under load whose every connection passes a gate, and what an operator does to it.

local Cluster = require('harness.cluster')
local Gate = require('chaos.gate')
local clock = require('clock')
local fiber = require('fiber')
local fio = require('fio')
local t = require('harness.test')
local workload = require('chaos.workload')

local BUCKET_COUNT = 120
-- Rebalancing must go on, and in the end come to rest, this soon after the faults are mended.
local PATIENCE = 120
local TRAP_TIME = 0.5

local Arena = {}
Arena.__index = Arena

local function open_gate(address, target)
    local gate = Gate.open(address, target)
    t.defer(function()
        gate:close()
    end)
    return gate
end

-- Calls and replication have a gate each, so that a master can take writes that do not replicate.
local function add_gates(replicaset)
    local sources = {}
    for i, node in ipairs(replicaset) do
        local real, for_log = Cluster.free_address(), Cluster.free_address()
        node.call_gate, node.log_gate = open_gate(node.address, real), open_gate(for_log, real)
        node.config.listen, node.config.replication = real, sources
        node.disks, sources[i] = 1, Cluster.uri(for_log)
    end
    replicaset.master = replicaset[1]
end

function Arena.new(sizes, variant)
    local self = setmetatable({ lives = 0, salvaged = {}, moved = 0, trapped = 0 }, Arena)
    self.masters = variant.masters
    local config = {
        bucket_count = BUCKET_COUNT,
        failover_ping_timeout = 1,
        rebalancer_max_sending = 3,
        replication_connect_timeout = 30,
        replication_sync_timeout = 0.1,
    }
    for key, value in pairs(variant.config or {}) do
        config[key] = value
    end
    Cluster.start({
        replicasets = sizes,
        master = self.masters.mode,
        engine = variant.engine,
        config = config,
        prepare = function(cluster)
            self.cluster = cluster
            for _, replicaset in ipairs(cluster.replicasets) do
                add_gates(replicaset)
            end
            function cluster.start_storage(_, node, is_writable)
                self:launch(node, is_writable)
            end
        end,
    })
    self.cluster:add_router('second_router')
    for _, replicaset in ipairs(self.cluster.replicasets) do
        replicaset.master:exec(workload.open_accounts, variant.engine, workload.BUCKET_SUM)
    end
    self.cluster:sync()
    self.masters.begin(self)
    Cluster.each(self.cluster.storages, function(node)
        self:enlist(node)
    end)
    return self
end

local function disk_of(node)
    return ('%s, disk %d'):format(node.name, node.disks)
end

function Arena:launch(node, is_writable)
    local config = table.deepcopy(self.cluster.config)
    self.masters.adjust(config, is_writable)
    self.lives = self.lives + 1
    local life = self.lives
    node.call_gate:set_listening(true)
    node:spawn():exec(workload.install_storage, node.replicaset.name, life, disk_of(node))
    node:call('vshard.storage.cfg', config, node.id)
end

function Arena:enlist(node)
    node:exec(function()
        box.space._bucket:on_replace(app.on_bucket)
    end)
    node.is_up, node.started, node.sent = true, 0, 0
end

function Arena:start(node, is_writable)
    self:launch(node, is_writable)
    self:enlist(node)
end

function Arena:kill(node, signal)
    t.ok(node:is_running(), node.name .. ' has ended by itself')
    node.is_up = false
    node:kill(signal)
    node.call_gate:set_listening(false)
end

function Arena:promote(node)
    self.masters.promote(self, node)
    node.replicaset.master = node
end

function Arena:demote(node)
    self.masters.demote(self, node)
end

function Arena:settle()
    self.masters.settle(self)
end

-- Gives a node the config as it is when the node is free to take it.
function Arena:configure(node)
    node.turn = node.turn or fiber.channel(1)
    node.turn:put(true)
    local func = node.id and 'vshard.storage.cfg' or 'vshard.router.cfg'
    local ok, err = pcall(node.call, node, func, self.cluster.config, node.id)
    node.turn:get()
    if not ok then
        error(err, 0)
    end
end

-- Notes how much of a dead instance's log lives on in the others, and deletes its files. It will
-- join afresh under its old UUID, and number its changes from that point on.
function Arena:destroy_disk(node)
    local function position(uuid)
        for _, member in pairs(box.info.replication) do
            if member.uuid == uuid then
                local status = member.upstream and member.upstream.status
                return status ~= 'follow' and status ~= 'sync' and member.lsn
            end
        end
    end
    local salvaged = t.wait('the survivors to agree', function()
        local agreed
        for _, other in ipairs(node.replicaset) do
            if other ~= node then
                local lsn = t.ok(other:exec(position, node.id))
                agreed = agreed or lsn
                t.eq(lsn, agreed)
            end
        end
        return agreed
    end)
    self.salvaged[disk_of(node)] = not self.masters.is_synchronous and salvaged or nil
    for _, file in ipairs(fio.listdir(node.dir)) do
        local path = node.dir .. '/' .. file
        if fio.path.is_dir(path) then
            fio.rmtree(path)
        elseif file ~= 'node.log' then
            fio.unlink(path)
        end
    end
    node.disks = node.disks + 1
end

local function is_stopped(node)
    local file = assert(io.open(('/proc/%d/stat'):format(node.pid)))
    local stat = file:read('*a')
    file:close()
    return stat:match('%) (%a)') == 'T'
end

-- Returns once the node has stopped in that change of `_bucket`, or has not come to it in time.
function Arena:trap(node, changes, is_after_commit)
    fiber.create(pcall, node.exec, node, function(trap)
        app.trap = trap
    end, { changes = changes, is_after_commit = is_after_commit })
    local deadline = clock.monotonic() + TRAP_TIME
    while not is_stopped(node) and clock.monotonic() < deadline do
        fiber.sleep(0.01)
    end
    self.trapped = self.trapped + (is_stopped(node) and 1 or 0)
end

-- Each storage gets the weights in its own time.
function Arena:set_weights(weights, random)
    for i, replicaset in ipairs(self.cluster.replicasets) do
        replicaset.config.weight = weights[i]
    end
    Cluster.each(self.cluster.storages, function(node)
        fiber.sleep(random(30) / 1000)
        t.ok(node:is_running(), node.name .. ' has ended by itself')
        self:configure(node)
    end)
end

-- Whether a transfer has begun since the last time that this was asked.
function Arena:has_begun_transfer()
    local has_begun = false
    Cluster.each(self.cluster.replicasets, function(replicaset)
        local node = replicaset.master
        local started, sent = node:exec(function()
            return app.started, app.sent
        end)
        has_begun, self.moved = has_begun or started > node.started, self.moved + sent - node.sent
        node.started, node.sent = started, sent
    end)
    return has_begun
end

function Arena:complaints()
    local all = {}
    for _, replicaset in ipairs(self.cluster.replicasets) do
        local info = replicaset.master:call('vshard.storage.info', { with_services = true })
        local said = { buckets = info.bucket, alerts = info.alerts }
        for name, service in pairs(info.services) do
            said[name] = service.error ~= '' and service.error or service.activity
        end
        all[replicaset.master.name] = said
    end
    return all
end

-- Waits, with no help to the cluster, and tells what the masters say if that is in vain.
function Arena:await(what, condition)
    local ok, err = pcall(t.wait, what, function()
        self.masters.refresh(self)
        return condition()
    end, PATIENCE)
    if not ok then
        error(('%s\n%s'):format(err, t.show(self:complaints())), 0)
    end
end

-- Whether every bucket is at rest, and each replicaset has its share within the threshold.
function Arena:is_balanced()
    local total = 0
    for _, replicaset in ipairs(self.cluster.replicasets) do
        total = total + (replicaset.config.weight or 1)
    end
    for _, replicaset in ipairs(self.cluster.replicasets) do
        local share = BUCKET_COUNT * (replicaset.config.weight or 1) / total
        local held = replicaset.master:call('vshard.storage.info').bucket
        if
            held.active ~= held.total
            or math.abs(held.active - share) >= 1 + share / 100
            or replicaset.master:call('vshard.storage.rebalancing_is_in_progress')
        then
            return false
        end
    end
    return true
end

function Arena:start_load(seed)
    for i, router in ipairs(self.cluster.routers) do
        router:exec(workload.start_router, i * 1e8, seed + i, self.masters.is_synchronous)
    end
end

-- Stops the load. Returns the record that `history.judge` takes, without the holdings.
function Arena:stop_load()
    local record = { bucket_count = BUCKET_COUNT, salvaged = self.salvaged }
    record.bucket_sum = workload.BUCKET_SUM
    record.writes, record.maps, record.violations = {}, 0, {}
    for _, router in ipairs(self.cluster.routers) do
        local writes, maps, violations = router:exec(workload.stop_router)
        table.move(writes, 1, #writes, #record.writes + 1, record.writes)
        table.move(violations, 1, #violations, #record.violations + 1, record.violations)
        record.maps = record.maps + maps
    end
    return record
end

-- What each replicaset holds. It fails unless its instances come to hold the same.
function Arena:holdings()
    local holdings = {}
    self.cluster:sync()
    for _, replicaset in ipairs(self.cluster.replicasets) do
        holdings[replicaset.name] = replicaset.master:exec(workload.dump)
        for _, node in ipairs(replicaset) do
            local is_same = pcall(t.eq, node:exec(workload.dump), holdings[replicaset.name])
            t.ok(is_same, node.name .. ' differs from its master')
        end
    end
    return holdings
end

return Arena
