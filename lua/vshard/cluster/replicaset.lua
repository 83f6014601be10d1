-- One replicaset as this process sees it. It lasts for as long as the config lists its id.

local Instance = require('vshard.cluster.instance')
local Lease = require('vshard.cluster.lease')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local stats = require('vshard.cluster.stats')

-- Waiting calls have dead instances tried again at most this often.
local RECONNECT_PAUSE = 0.05
-- The end of a switchover may be heard of before its new master is, by this long at most.
local SWITCHOVER_ECHO = 1
-- A master that has announced its stop is expected back, or replaced, for this long.
local RESTART_TIME = 10

---@class vshard.Replicaset
---@field id string
---@field cluster vshard.Cluster
---@field options vshard.ReplicasetOptions
---@field is_auto boolean
---@field instances table<string, vshard.Instance>
---@field master? vshard.Instance
---@field rivals vshard.Instance[] Others that say they are master.
---@field readers vshard.Instance[] The connected instances, in the order to try them.
---@field healthy_readers integer How many of those, from the first, are in good health.
---@field fittest_readers integer How many, from the first, are as healthy as the first.
---@field best_reader? vshard.Instance
---@field reader? vshard.Instance The first reader, or while there is none the last that was.
---@field write_link vshard.Link|false The open link to the master.
---@field read_link vshard.Link|false The open link to the first reader.
---@field turns { any: integer, replica: integer } Rotate each kind of balanced read.
---@field bucket_count integer Buckets that a router has routes to here.
---@field stats vshard.Stats
---@field changed vshard.Cond Broadcast on any news of its instances and links.
---@field first_async_write? vshard.AsyncWrite The ends of the queue of those that wait to be sent.
---@field last_async_write? vshard.AsyncWrite
---@field is_watched boolean
---@field is_removed? boolean
---@field used_at number
---@field private last_master? vshard.Instance
---@field private has_resigned? boolean That one has since said that it is not master.
---@field private switching_until? number
---@field private reconnected_at number
---@field private checked_at? number
local Replicaset = require('vshard.reload').class('Replicaset')

---@param cluster vshard.Cluster
---@param id string
---@return vshard.Replicaset
function Replicaset.new(cluster, id)
    local replicaset = setmetatable({
        id = id,
        cluster = cluster,
        instances = {},
        rivals = {},
        readers = {},
        healthy_readers = 0,
        fittest_readers = 0,
        write_link = false,
        read_link = false,
        turns = { any = 0, replica = 0 },
        bucket_count = 0,
        stats = stats.new(),
        changed = host.cond(),
        is_watched = false,
        used_at = 0,
        reconnected_at = 0,
    }, Replicaset)
    replicaset.stats.masterless_since = host.clock()
    return replicaset
end

---@private
---@param master? vshard.Instance
function Replicaset:set_master(master)
    local old, counters = self.master, self.stats
    if master == old then
        return
    end
    self.master = master
    if master then
        if counters.masterless_since then
            local spell = host.clock() - counters.masterless_since
            counters.masterless_seconds = counters.masterless_seconds + spell
            counters.masterless_since = nil
        end
        if self.last_master and self.last_master.id ~= master.id then
            counters.master_changes = counters.master_changes + 1
            if self.last_master.link then
                self.last_master.link:give_up_repeatable('is no longer master')
            end
        end
        self.last_master, self.has_resigned = master, false
    else
        counters.masterless_since = host.clock()
    end
    if self.is_auto and self.is_watched then
        log.info('the master of %s is %s', self.id, master and master.label or 'not known')
    end
    self.cluster.events.master_changed(self, master, old)
end

---@param id string An instance that has left the config, or is now reached in another way.
function Replicaset:remove_instance(id)
    local instance = self.instances[id]
    self.instances[id], instance.is_removed = nil, true
    instance:disconnect()
end

---@param options vshard.ReplicasetOptions
function Replicaset:configure(options)
    self.options, self.is_auto = options, options.master.mode == 'auto'
    for id, instance_options in pairs(options.instances) do
        self.instances[id] = self.instances[id] or Instance.new(self, id)
        self.instances[id]:configure(instance_options)
    end
    local readers, healthy, fittest = {}, 0, 0
    for rank, reader in ipairs(self.readers) do
        if not reader.is_removed then
            table.insert(readers, reader)
            healthy = healthy + (rank <= self.healthy_readers and 1 or 0)
            fittest = fittest + (rank <= self.fittest_readers and 1 or 0)
        end
    end
    self.readers, self.healthy_readers, self.fittest_readers = readers, healthy, fittest
    if not self.is_auto then
        self.rivals = {}
        self:set_master(self.instances[options.master.id])
    elseif self.master and (self.master.is_removed or not self.is_watched) then
        self:set_master(nil)
    end
    self:refresh()
end

---Takes in a view from the runtime: see src/routing/view.rs.
---@param view table
function Replicaset:update(view)
    local function instances_of(ids)
        local list = {}
        for i, id in ipairs(ids) do
            list[i] = self.instances[id]
        end
        return list
    end
    for _, pair in ipairs(view.instances) do
        self.instances[pair[1]]:update(pair[2])
    end
    if #view.rivals > #self.rivals then
        log.warn('replicaset %s has several masters', self.id)
    end
    self.rivals, self.readers = instances_of(view.rivals), instances_of(view.readers)
    self.healthy_readers, self.best_reader = view.healthy_readers, self.instances[view.best_reader]
    self.fittest_readers = view.fittest_readers
    self:set_master(self.instances[view.master])
    local last = self.last_master and self.last_master.view
    -- One that is about to exit denies its role too, and may well have it again after its restart.
    if last and last.is_connected and not last.trouble and not self.last_master:is_closing() then
        self.has_resigned = not last.is_master
    end
    self:refresh()
    self:follow_switchover()
end

---@private
function Replicaset:follow_switchover()
    local last, word = self.switching_until, self.last_master and self.last_master.view.last_word
    local echo = word and word.life ~= 'running' and RESTART_TIME or SWITCHOVER_ECHO
    self.switching_until = last and math.min(last, host.clock() + echo)
    for _, instance in pairs(self.instances) do
        if instance.view.switchover or instance == self.last_master and instance:is_closing() then
            self.switching_until = math.huge
        end
        if instance ~= self.master then
            Lease.follow(instance)
        end
    end
    -- The whole switchover may have passed between two questions to the old master.
    local successor = self.last_master and self.instances[self.last_master.view.successor]
    if successor and not successor.view.trouble then
        self.switching_until = math.huge
    end
    if self.master then
        self.switching_until = nil
    end
end

---It has no master because of a switchover or a planned stop, and so will have one in a moment.
---@return boolean
function Replicaset:is_switching()
    return self.switching_until ~= nil and host.clock() < self.switching_until
end

---The master; or while there is none, the last one if it is handing over, or is back but cannot
---yet tell its role.
---@return vshard.Instance?
function Replicaset:presumed_master()
    local last = self.last_master
    local is_starting = last and last.view.is_connected and last.view.trouble
    local is_presumed = self:is_switching()
        or self.is_auto and is_starting and not self.has_resigned
    return self.master or is_presumed and last or nil
end

---@param instance? vshard.Instance
---@return vshard.Link|false
local function open_link(instance)
    local link = instance and instance.link
    return link ~= nil and link.state == 'open' and link
end

---Brings the shortcuts of the fast path up to date, and wakes the calls that wait.
function Replicaset:refresh()
    self.write_link, self.read_link = open_link(self.master), open_link(self.readers[1])
    self.reader = self.readers[1] or self.reader
    if self.reader and self.reader.is_removed then
        self.reader = nil
    end
    self.changed:broadcast()
end

---Has the runtime watch the replicaset. A storage watches only those that it is using, and checks
---them as often as a router does only while it is: see src/routing/checks.rs.
function Replicaset:demand()
    local cluster, now = self.cluster, host.clock()
    self.used_at = now
    if not self.is_watched and not self.is_removed then
        self.is_watched, self.checked_at = assert(cluster.native:watch(self.id)), now
    elseif
        cluster.events.is_needed
        and now >= (self.checked_at or 0) + cluster.config.options.failover.interval
    then
        self.checked_at = now
        self:recheck()
    end
end

---Stops watching, and gives up the connections.
function Replicaset:release()
    self.is_watched = false
    self.cluster.native:unwatch(self.id)
    for _, instance in pairs(self.instances) do
        instance:disconnect()
    end
    self.readers, self.rivals, self.healthy_readers, self.fittest_readers = {}, {}, 0, 0
    if self.is_auto then
        self.master = nil
    end
    self:refresh()
end

---Has every connected instance asked about itself now.
function Replicaset:recheck()
    self.cluster.native:recheck(self.id, false)
end

---Like `recheck`, for a caller who is about to wait. It also has dead instances tried again,
---unless one of them turned us away: that one would only do so again.
function Replicaset:hurry()
    local should_reconnect = host.clock() > self.reconnected_at + RECONNECT_PAUSE
    -- Our storages announce their changes, so a stream of waiting calls need not keep asking.
    local should_ask = should_reconnect
    for _, instance in pairs(self.instances) do
        should_ask = should_ask or not (instance.view.is_ours or instance:is_down())
        local trouble = instance:is_down() and instance.view.trouble
        if trouble and trouble.kind ~= 'unreachable' and not trouble.wrong_name then
            should_reconnect = false
        end
    end
    if should_reconnect then
        self.reconnected_at = host.clock()
    end
    if should_ask then
        self.cluster.native:recheck(self.id, should_reconnect)
    end
end

---Opens links to those that may become master, so that a waiting write can leave at once.
function Replicaset:connect_candidates()
    for _, instance in pairs(self.instances) do
        if self.is_auto and instance.view.is_connected then
            instance:connect()
        end
    end
end

---Waits for news, at most `longest` seconds. Returns false once the deadline has passed.
---@param deadline number
---@param longest? number
---@return boolean
function Replicaset:wait(deadline, longest)
    local left = deadline - host.clock()
    if left > 0 then
        self.changed:wait(math.min(left, longest or host.FOREVER))
        host.check_cancelled()
    end
    return left > 0
end

---The state of each instance, as the cause of an error.
---@return string
function Replicaset:describe()
    local states = {}
    for _, instance in pairs(self.instances) do
        table.insert(states, instance:describe())
    end
    table.sort(states)
    return #states > 0 and table.concat(states, '; ') or 'it has no instances'
end

---The error of one instance, if every one has the wrong name.
---@return vshard.Error?
function Replicaset:misnamed()
    local err
    for _, instance in pairs(self.instances) do
        err = instance:misnamed()
        if not err then
            break
        end
    end
    return err
end

---@return vshard.Error
function Replicaset:missing_master()
    local cause = self.is_auto and self:describe() or 'no instance has master = true in the config'
    return errors.because(errors.new('MISSING_MASTER', self.id), cause)
end

---@param deadline number
---@return vshard.Instance?, vshard.Error?
function Replicaset:await_master(deadline)
    self:demand()
    if not self.master and self.is_auto then
        self:hurry()
    end
    while not self.master do
        if not self.is_auto or self.is_removed or not self:wait(deadline) then
            return nil, self:missing_master()
        end
    end
    return self.master
end

return Replicaset
