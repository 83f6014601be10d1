-- The router's map from buckets to replicasets, and the search for a bucket that it lacks.

local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local parallel = require('vshard.parallel')

-- One search lasts at most this long. Callers with more time start another.
local SEARCH_TIME = 1
-- An instance that is silent for this long is passed over for another of its replicaset.
local PATIENCE = 0.2

---@class vshard.Search
---@field done vshard.Cond
---@field is_over? boolean
---@field err? vshard.Error

---@class vshard.Routes
---@field map table<integer, vshard.Replicaset|false> An entry for every bucket.
---@field known integer
---@field private cluster vshard.Cluster
---@field private searches table<integer, vshard.Search>
local Routes = require('vshard.reload').class('Routes')

---@param cluster vshard.Cluster
---@param bucket_count integer
---@return vshard.Routes
function Routes.new(cluster, bucket_count)
    local map = {}
    for bucket = 1, bucket_count do
        map[bucket] = false
    end
    return setmetatable({ map = map, known = 0, cluster = cluster, searches = {} }, Routes)
end

---@param bucket any Anything but a bucket of this cluster is ignored.
---@param replicaset? vshard.Replicaset
function Routes:set(bucket, replicaset)
    local old = self.map[bucket]
    local new = replicaset ~= nil and not replicaset.is_removed and replicaset
    if old == nil or old == new then
        return
    end
    self.map[bucket] = new
    if old then
        old.bucket_count, self.known = old.bucket_count - 1, self.known - 1
    end
    if new then
        new.bucket_count, self.known = new.bucket_count + 1, self.known + 1
    end
end

---@param only_removed? boolean Keep the routes to replicasets that are still in the config.
function Routes:clear(only_removed)
    for bucket, replicaset in ipairs(self.map) do
        if replicaset and (replicaset.is_removed or not only_removed) then
            self:set(bucket, nil)
        end
    end
end

---A link to a master that the config names can be quicker than the monitor, which brings the
---storage's `bucket_count`. No route may be learnt before that has been compared with the router's.
---@param request vshard.Request One that has been answered.
---@return boolean is_in_time
function Routes:await_monitor(request)
    local instance = request.link.instance
    while self.known == 0 and (not instance.view.is_connected or instance.view.trouble) do
        instance.replicaset:hurry()
        if not instance.replicaset:wait(request.deadline) then
            return false
        end
    end
    return true
end

---A replicaset's record of a bucket, if it has one.
---@param replicaset vshard.Replicaset
---@param bucket integer
---@param request table The request's deadline, and whom it goes to.
---@return table? record, vshard.Error?
function Routes.stat(replicaset, bucket, request)
    request.func, request.args = 'vshard.storage.bucket_stat', { bucket }
    local record, err = call.ask(replicaset, request)
    if errors.name_of(err) == 'WRONG_BUCKET' then
        return nil
    end
    return record, err
end

---Asks every replicaset at once. A bucket on its way is routed to its source, who will say where
---it went, and only failing that to its destination. An answer from its owner overrides either.
---@private
---@param bucket integer
---@param search vshard.Search
function Routes:search(bucket, search)
    local deadline, destination = host.clock() + SEARCH_TIME, nil
    local function settle_for_destination()
        if destination and not (self.map[bucket] or search.is_over) then
            self:set(bucket, destination)
            search.done:broadcast()
        end
    end
    local _, failures = parallel(self.cluster.replicasets, function(replicaset)
        local request = { deadline = deadline, prefers_master = true, attempt_timeout = PATIENCE }
        if #replicaset.readers < 2 then
            request.attempt_timeout = nil
        end
        local record, err = Routes.stat(replicaset, bucket, request)
        if record and not self:await_monitor(request) then
            return nil, errors.timeout()
        end
        local traits = record and native.statuses[record.status] or {}
        if traits.is_writable or (traits.is_readable and not self.map[bucket]) then
            self:set(bucket, replicaset)
            if self.searches[bucket] == search then
                self.searches[bucket] = nil
            end
            search.done:broadcast()
        elseif traits.is_moving and not traits.is_readable then
            destination = replicaset
            host.spawn('vshard.locate', function()
                host.sleep(PATIENCE)
                settle_for_destination()
            end)
        end
        return nil, err
    end)
    settle_for_destination()
    local id, err = next(failures)
    if not id then
        search.err = errors.new('NO_ROUTE_TO_BUCKET', bucket)
    elseif errors.name_of(err) == 'UNREACHABLE_REPLICASET' then
        search.err, err.bucket_id = err, bucket
    else
        search.err = errors.make(err)
    end
    if self.searches[bucket] == search then
        self.searches[bucket] = nil
    end
    search.is_over = true
    search.done:broadcast()
end

---Why a search has not ended: the first replicaset that cannot be asked, if there is one.
---@param bucket integer
---@param is_write? boolean
---@return vshard.Error?
function Routes:obstacle(bucket, is_write)
    for _, replicaset in pairs(self.cluster.replicasets) do
        if replicaset.healthy_readers == 0 then
            local request = { func = '', deadline = 0, bucket = bucket, is_write = is_write }
            request.is_internal = true
            local _, err = choice.link(replicaset, request)
            if err then
                return err
            end
        end
    end
end

---The search for a bucket, which begins now unless one is under way.
---@param bucket integer
---@return vshard.Search
function Routes:look_for(bucket)
    local search = self.searches[bucket]
    if not search then
        search = { done = host.cond() }
        self.searches[bucket] = search
        host.spawn('vshard.locate', self.search, self, bucket, search)
    end
    return search
end

---The bucket's replicaset, after one search at most. Callers of one bucket share the search.
---@param bucket integer
---@param deadline number
---@param is_write? boolean Chooses the error for a replicaset that is out of reach.
---@return vshard.Replicaset?, vshard.Error?
function Routes:locate(bucket, deadline, is_write)
    if self.map[bucket] then
        return self.map[bucket] --[[@as vshard.Replicaset]]
    end
    local search = self:look_for(bucket)
    while not self.map[bucket] do
        if search.is_over or host.clock() >= deadline then
            return nil, self:obstacle(bucket, is_write) or search.err or errors.timeout()
        end
        search.done:wait(deadline - host.clock())
        host.check_cancelled()
    end
    return self.map[bucket] --[[@as vshard.Replicaset]]
end

return Routes
