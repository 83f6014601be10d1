-- The cluster as one router or storage sees it. One fiber waits for the runtime's news and
-- applies it, so that everyone else reads plain tables.

local Replicaset = require('vshard.cluster.replicaset')
local host = require('vshard.host')
local native = require('vshard.native')
local network = require('vshard.cluster.network')
local tasks = require('vshard.tasks')

-- The fiber also wakes this often with no news: a fork leaves no thread to send any.
local TICK = 1
-- A storage stops watching a replicaset that it has not used for this long.
local IDLE_TIME = 90
-- The runtime ends a survey at its timeout. This much later, the survey itself has been lost.
local SURVEY_GRACE = 10

---@class vshard.ClusterEvents
---@field master_changed fun(of: vshard.Replicaset, new: vshard.Instance?, old: vshard.Instance?)
---@field updated fun() After news of any replicaset.
---@field is_needed? fun(replicaset: vshard.Replicaset): boolean A storage's. Routers watch all.

---@class vshard.Cluster
---@field config vshard.Config
---@field native any
---@field network table<string, function> How the protocols in Rust reach it.
---@field events vshard.ClusterEvents
---@field replicasets table<string, vshard.Replicaset>
---@field is_stopped? boolean
---@field private aliases table<string, vshard.Replicaset>
---@field private opening table<integer, vshard.Link>
---@field private surveys table<integer, { done: vshard.Cond, status: table? }>
---@field private swept_at number
local Cluster = require('vshard.reload').class('Cluster')

---The caller goes on with `configure`, before it yields.
---@param name string
---@param config vshard.Config
---@param events vshard.ClusterEvents
---@return vshard.Cluster
function Cluster.new(name, config, events)
    local cluster = setmetatable({
        native = assert(native.cluster(config.native, host.wire.features, events.is_needed ~= nil)),
        events = events,
        replicasets = {},
        opening = {},
        surveys = {},
        swept_at = host.clock(),
    }, Cluster)
    cluster.network = network({}, cluster)
    cluster:start_following('vshard.news.' .. name)
    return cluster
end

---@private
---@param replicaset vshard.Replicaset
function Cluster:remove(replicaset)
    self.replicasets[replicaset.id], replicaset.is_removed = nil, true
    for id in pairs(replicaset.instances) do
        replicaset:remove_instance(id)
    end
    replicaset.master = nil
    replicaset:release()
end

---Does not yield. Connections that the new config still describes are kept.
---@param config vshard.Config
function Cluster:configure(config)
    local sharding = config.options.sharding
    for _, pair in ipairs(assert(self.native:reconfigure(config.native))) do
        self.replicasets[pair[1]]:remove_instance(pair[2])
    end
    self.config, self.aliases = config, {}
    for id, replicaset in pairs(self.replicasets) do
        if not sharding[id] then
            self:remove(replicaset)
        end
    end
    for id, options in pairs(sharding) do
        local replicaset = self.replicasets[id] or Replicaset.new(self, id)
        self.replicasets[id], self.aliases[options.uuid or id] = replicaset, replicaset
        replicaset:configure(options)
    end
    for _, replicaset in pairs(self.replicasets) do
        if not self.events.is_needed or self.events.is_needed(replicaset) then
            replicaset:demand()
        end
    end
end

---A replicaset by the id that a peer or an old record gives it: its key, or its UUID.
---@param id any
---@return vshard.Replicaset?
function Cluster:find(id)
    return type(id) == 'string' and (self.replicasets[id] or self.aliases[id:lower()]) or nil
end

---Has the runtime connect a link.
---@param link vshard.Link
function Cluster:open(link)
    local ticket, reason = self.native:connect(link.instance.replicaset.id, link.instance.id)
    if ticket then
        self.opening[ticket] = link
    else
        link:close(reason)
    end
end

---Has the runtime ask every instance about itself, and waits for the verdict.
---@param timeout number
---@param query? { by: string, limit: integer } Asks for a ranking of the buckets instead.
---@return table?, string?
function Cluster:survey(timeout, query)
    local ticket, reason = self.native:survey(timeout, query)
    if not ticket then
        return nil, reason
    end
    local survey, deadline = { done = host.cond() }, host.clock() + timeout + SURVEY_GRACE
    self.surveys[ticket] = survey
    while not survey.status and not self.is_stopped and host.clock() < deadline do
        survey.done:wait(deadline - host.clock())
        host.check_cancelled()
    end
    self.surveys[ticket] = nil
    return survey.status, not survey.status and 'it stopped while it asked the cluster' or nil
end

---@private
function Cluster:release_idle()
    local now = host.clock()
    if self.events.is_needed and now > self.swept_at + IDLE_TIME / 4 then
        self.swept_at = now
        for _, replicaset in pairs(self.replicasets) do
            local is_idle = replicaset.is_watched and now > replicaset.used_at + IDLE_TIME
            if is_idle and not self.events.is_needed(replicaset) then
                replicaset:release()
            end
        end
    end
end

---@private
function Cluster:apply_news()
    local news = assert(self.native:take_news())
    for ticket, connection in pairs(news.connections) do
        local link = self.opening[ticket]
        self.opening[ticket] = nil
        if type(connection) == 'string' then
            link:close(connection)
        else
            link:open(connection)
            link.instance.replicaset:refresh()
        end
    end
    for id, view in pairs(news.views) do
        self.replicasets[id]:update(view)
    end
    for _, pair in ipairs(news.statuses) do
        local survey = self.surveys[pair[1]]
        if survey then
            self.surveys[pair[1]], survey.status = nil, pair[2]
            survey.done:signal()
        end
    end
    for _, text in ipairs(news.crashes) do
        tasks.note_crash(text)
    end
    if next(news.views) then
        self.events.updated()
    end
    self:release_idle()
end

---@private
function Cluster:follow_news()
    local descriptor = self.native:descriptor()
    while not self.is_stopped do
        host.iowait(descriptor, 'R', TICK)
        host.check_cancelled()
        if not self.is_stopped then
            local ok, err = pcall(self.apply_news, self)
            if not ok then
                tasks.note_crash(tostring(err))
            end
        end
    end
    self.native:close()
end

---@package
---@param fiber_name string
function Cluster:start_following(fiber_name)
    tasks.spawn(fiber_name, function()
        self:follow_news()
    end, function()
        self:start_following(fiber_name)
    end)
end

---Ends the runtime's tasks. Each connection closes once its calls in flight have ended.
function Cluster:stop()
    self.is_stopped = true
    for _, link in pairs(self.opening) do
        link:close('is not in use any more')
    end
    for _, replicaset in pairs(self.replicasets) do
        self:remove(replicaset)
    end
    for _, survey in pairs(self.surveys) do
        survey.done:signal()
    end
    self.opening, self.aliases = {}, {}
    self.native:stop()
end

return Cluster
