-- A write whose function takes many rows at once. It is a batch of src/router/batch.rs in which a
-- row stands for a call, so each replicaset gets one request, and only the rows that a storage has
-- refused are sent again. lua/vshard/storage/call/rows.lua is the other side.

local call = require('vshard.cluster.call')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local functions_of = require('vshard.router.cluster')
local host = require('vshard.host')
local many = require('vshard.router.many')
local native = require('vshard.native')
local pursuit = require('vshard.router.pursuit')

---@class vshard.RowsWrite
---@field func string
---@field args any[]
---@field columns integer[] The places in `args` of the arrays that have an item for each row.
---@field buckets integer[] Of each row.
---@field is_whole boolean The rows on one storage must reach the function together.
---@field deadline number

---What one run of the function has returned, and the place of the first row that it was given.
---@alias vshard.RowsReply { first: integer, values: any[] }

---@class vshard.RowsBatch: vshard.Batch
---@field write vshard.RowsWrite
---@field replies vshard.RowsReply[]
---@field held_by table<integer, vshard.Replicaset> By bucket. The rows of a whole write stay with
---their replicaset until it says that the bucket has left, whatever the routes say meanwhile.
---@field targets table<integer[], vshard.Replicaset> Of the groups that `route` has made.
local Batch = setmetatable({}, many.Batch)
Batch.__index = Batch

---@param place integer
---@return integer
function Batch:bucket_at(place)
    return self.write.buckets[place]
end

---@param places integer[]
---@return table<string, integer[]>? groups, any unrouted
function Batch:route(places)
    if self.router.miscount then
        return nil, self.router:refusal()
    end
    local groups, unrouted = {}, {}
    for _, place in ipairs(places) do
        local bucket = self.write.buckets[place]
        local holder = self.held_by[bucket]
        local owner = holder and not holder.is_removed and holder or self.router.routes.map[bucket]
        if owner and not groups[owner.id] then
            groups[owner.id] = {}
            self.targets[groups[owner.id]] = owner
        end
        if owner then
            self.errors[place] = nil
        end
        table.insert(owner and groups[owner.id] or unrouted, place)
    end
    return groups, unrouted[1] and unrouted
end

---A row that is held back with the others has their error, which says nothing of its own bucket.
---@param places integer[]
---@param attempts integer
function Batch:follow(places, attempts)
    for _, place in ipairs(places) do
        local bucket, err = self.write.buckets[place], self.errors[place]
        if err.bucket_id == bucket then
            pursuit.follow(self.router, bucket, attempts, err)
        end
    end
end

---The statistics count requests, not rows.
---@param id string
---@param ended integer
---@param failed integer
---@param retried integer
function Batch:record(id, ended, failed, retried)
    many.Batch.record(self, id, math.min(ended, 1), math.min(failed, 1), math.min(retried, 1))
end

---The function's arguments for some of the rows.
---@private
---@param places integer[]
---@return any[]
function Batch:arguments(places)
    local write = self.write
    local args = { host.unpack(write.args) }
    for _, column in ipairs(write.columns) do
        local all, some = args[column], {}
        for i, place in ipairs(places) do
            some[i] = all[place]
        end
        args[column] = some
    end
    return args
end

---@private
---@param places integer[] The rows that the function has been given.
---@param values any[] What it has returned.
function Batch:keep(places, values)
    for _, place in ipairs(places) do
        self.results[place] = true
    end
    table.insert(self.replies, { first = places[1], values = values })
end

---@param link vshard.Link
---@return boolean
function Batch.is_taken_by(_, link)
    return link.instance.view.has_row_calls == true
end

---@param link vshard.Link
---@param places integer[]
---@param ticket integer
---@return table waiter
function Batch:send(link, places, _, ticket)
    local buckets = {}
    for i, place in ipairs(places) do
        buckets[i] = self.write.buckets[place]
        self.held_by[buckets[i]] = self.write.is_whole and link.instance.replicaset or nil
    end
    local write, args = self.write, self:arguments(places)
    local command = { 'call_on_rows', buckets, write.is_whole, write.func, args, write.columns }
    local waiter = many.start_command(link, command, ticket)
    if waiter.outcome then
        waiter:broadcast()
    end
    return waiter
end

---@param places integer[]
---@param waiter vshard.Future
---@return integer?, any, string?
function Batch:take_answer(places, waiter)
    ---@type vshard.RowsAnswer?
    local answer, err, failure = call.finish(waiter, 0)
    if not answer then
        return nil, err, failure or 'other'
    end
    local refusals, given, refused = {}, {}, {}
    for _, refusal in ipairs(answer.refusals) do
        refusals[refusal.bucket_id] = errors.make(refusal)
        if refusal.name == 'WRONG_BUCKET' then
            self.held_by[refusal.bucket_id] = nil
        end
    end
    local has_run = answer.values ~= nil or answer.failure ~= nil
    for _, place in ipairs(places) do
        local refusal = refusals[self.write.buckets[place]] or not has_run and answer.refusals[1]
        if refusal then
            self.errors[place] = refusal
            table.insert(refused, { place, call.failure_of(refusal) })
        else
            table.insert(given, place)
        end
    end
    if answer.values then
        self:keep(given, answer.values)
    elseif answer.failure then
        self:fail(given, answer.failure)
    end
    return answer.failure and #places or #refused, refused[1] and refused
end

---For a storage that lacks `call_on_rows`: a direct call, which follows no bucket. It yields.
---@param places integer[]
function Batch:send_singly(places)
    local replicaset = self.targets[places]
    local outcome, value = call.perform(replicaset, {
        func = self.write.func,
        args = self:arguments(places),
        deadline = self.deadline,
        is_write = true,
    })
    if outcome then
        self:keep(places, value)
    else
        self:fail(places, value)
    end
    self:record(replicaset.id, 1, outcome and 0 or 1, 0)
end

---Returns the replies, and by place the errors of the rows that are in none.
---@param router vshard.Router
---@param write vshard.RowsWrite
---@return vshard.RowsReply[] replies, table<integer, any> errors
return function(router, write)
    local batch = setmetatable({
        router = router,
        write = write,
        mode = pursuit.MODES.callrw,
        started = host.clock(),
        deadline = write.deadline,
        replies = {},
        results = {},
        errors = {},
        held_by = {},
        targets = {},
    }, Batch)
    local places = {}
    for place = 1, #write.buckets do
        places[place] = place
    end
    driver.run(native.call_many(functions_of(router), batch, places))
    return batch.replies, batch.errors
end
