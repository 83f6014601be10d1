-- Runs a request of a scan under its view, and tells it which rows to leave out. The rules are in
-- src/storage/views.

local buckets = require('vshard.storage.bucket.records')
local driver = require('vshard.driver')
local fiber = require('fiber')
local host = require('vshard.host')
local state = require('vshard.storage.state')
local visible = require('vshard.storage.bucket.rows.visible')

---@class vshard.ViewRun
---@field id integer
---@field fiber integer
---@field has_more? boolean Its job sets this if the scan will ask for another page.
---@field private hidden? table<integer, true>
---@field private count integer Of those.
---@field private changes integer `buckets.changes` when they were last fetched.
---@field private shown? table<integer, boolean>
local Run = require('vshard.reload').class('ViewRun')

---@type table<integer, vshard.ViewRun> By fiber.
local runs = require('vshard.reload').keep('storage.view.runs', {})

---The buckets outside the view that may have rows here, or nil if there are none. More may
---arrive at any yield.
---@return table<integer, true>?
function Run:hidden_buckets()
    if self.changes ~= buckets.changes then
        self.changes = buckets.changes
        for _, id in ipairs(state.core:hidden_buckets(self.id, self.count)) do
            self.hidden = self.hidden or {}
            self.hidden[id], self.count = true, self.count + 1
        end
    end
    return self.hidden
end

---Whether this instance answers for the bucket.
---@param id number
---@return boolean
function Run:shows(id)
    self.shown = self.shown or {}
    if self.shown[id] == nil then
        self.shown[id] = state.core:shows_bucket(self.id, id)
    end
    return self.shown[id]
end

Run.row_test, Run.restrict, Run.count_rows = visible.test, visible.restrict, visible.count

local view = {}

---That of the running fiber.
---@return vshard.ViewRun?
function view.current()
    return runs[fiber.id()]
end

---@param run vshard.ViewRun
---@param ok boolean
---@param ... any
---@return any ...
local function finish(run, ok, ...)
    runs[run.fiber] = nil
    local _, refusal = state.core:end_view(run.id, run.has_more == true)
    if refusal or not ok then
        error(refusal or ..., 0)
    end
    return ...
end

---Returns or raises what the job does. It raises a refusal, so that no result can pass for one.
---@param ticket table A `Ticket` of src/protocol/wire/views.rs.
---@param job fun(run: vshard.ViewRun, args: any): ...
---@param args any
---@return any ...
function view.run(ticket, job, args)
    local id, refusal = state.core:begin_view(ticket)
    while not id and not refusal do
        refusal = select(2, driver.finish(state.core:prepare_views()))
        if not refusal then
            id, refusal = state.core:begin_view(ticket)
        end
    end
    if refusal then
        error(refusal, 0)
    end
    local run = setmetatable({ id = id, fiber = fiber.id(), count = 0, changes = -1 }, Run)
    runs[run.fiber] = run
    return finish(run, pcall(job, run, args))
end

---Whether a map-reduce function is to count that bucket's rows. Outside a view, whether the
---bucket takes reads here.
---@param id integer
---@return boolean
function view.is_visible(id)
    id = host.lower(id)
    if type(id) ~= 'number' then
        error('Usage: vshard.storage.is_visible(bucket_id)', 0)
    elseif not buckets.is_id(id) then
        return false
    end
    local run = view.current()
    if run then
        return run:shows(id)
    end
    return buckets.look_up_access(id) >= buckets.READ
end

return view
