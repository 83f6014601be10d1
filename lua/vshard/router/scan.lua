-- The requests of one scan under a view. The protocol is in src/router/view, and is started only
-- when the router has no view or a request fails: in a cluster at rest there is nothing to decide.

local Future = require('vshard.cluster.future')
local call = require('vshard.cluster.call')
local choice = require('vshard.cluster.choice')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local functions_of = require('vshard.router.cluster')
local host = require('vshard.host')
local native = require('vshard.native')

local AT_ONCE = { is_async = true }

-- A request is encoded before anything else can run, so these serve for all. The first is a
-- `Ticket` of src/protocol/wire/views.rs.
local ticket = {}
---@type any[]
local arguments = { false, ticket, false }

---The buckets of one replicaset in a view, and their name: see src/bucket/set.rs.
---@alias vshard.Share { name: string, buckets: table }

---@class vshard.View
---@field shares table<string, vshard.Share> By replicaset.
---@field count integer
---@field config vshard.Config The router's, when it was taken.

---@alias vshard.ScanMode { is_write: boolean?, prefers_replica: boolean?, is_balanced: boolean? }

---One request to one replicaset.
---@class vshard.Page
---@field replicaset_id string
---@field args any Those of the storage's command, after the ticket.
---@field opts? vshard.CallOptions How its reply is delivered.
---@field future? vshard.Future Of its last attempt.

---@class vshard.Scan
---@field router vshard.Router
---@field mode vshard.ScanMode
---@field command string It raises its refusals, and takes a ticket and `vshard.Page.args`.
---@field pages vshard.Page[] The first of each replicaset.
---@field view? vshard.View
---@field failed_at? string The replicaset that the last error came from.
---@field unsupported? vshard.Link It leads to an instance that has no views.
---@field private cond vshard.Cond
local Scan = require('vshard.reload').class('Scan')

---@param router vshard.Router
---@param mode vshard.ScanMode
---@param command string
---@return vshard.Scan
function Scan.new(router, mode, command)
    local view = router.view
    return setmetatable({
        router = router,
        mode = mode,
        command = command,
        pages = {},
        view = view and view.config == router.config and view or nil,
        cond = host.cond(),
    }, Scan)
end

---@param page vshard.Page
---@param link vshard.Link
---@param name string That of the share.
---@param buckets? table
---@param is_shared? true
function Scan:send(page, link, name, buckets, is_shared)
    ticket.name, ticket.buckets = name, buckets
    ticket.is_shared, ticket.needs_master = is_shared, self.mode.is_write
    arguments[1], arguments[3] = self.command, page.args
    page.future = Future.new(link, page --[[@as vshard.Request]], self.cond)
    link:start(page.future, call.SERVICE, arguments, 0, false)
    ticket.buckets, arguments[3] = nil, false
end

---@param replicaset vshard.Replicaset
---@param mode vshard.ScanMode
---@return vshard.Link|false|nil
local function link_at_once(replicaset, mode)
    if mode.is_write and replicaset.write_link then
        return replicaset.write_link
    elseif
        replicaset.read_link and not (mode.is_write or mode.prefers_replica or mode.is_balanced)
    then
        return replicaset.read_link
    end
    local request = {
        func = '',
        deadline = 0,
        opts = AT_ONCE,
        is_write = mode.is_write,
        prefers_replica = mode.prefers_replica,
        is_balanced = mode.is_balanced,
    }
    return (choice.link(replicaset, request))
end

---Sends a page under the scan's view, if that takes no wait.
---@private
---@param page vshard.Page
---@param is_shared? true
function Scan:try_to_send(page, is_shared)
    local share = self.view and self.view.shares[page.replicaset_id]
    local replicaset = share and self.router.cluster.replicasets[page.replicaset_id]
    local link = replicaset and link_at_once(replicaset, self.mode)
    if share and link then
        self:send(page, link, share.name, nil, is_shared)
    end
end

---Nothing if the request has run, even if its function has raised an error.
---@param future vshard.Future
---@return any err, string? kind
local function failure_of(future)
    if future.outcome == 'values' then
        return nil
    end
    local _, err, kind = call.finish(future, 0)
    if future.outcome == 'raised' and kind == 'other' then
        kind = call.failure_of(err)
        if kind ~= 'not_master' and errors.name_of(err) ~= 'VIEW_IS_LOST' then
            return nil
        end
    end
    return err, kind
end

---Waits until all the pages have run, or one has failed.
---@param pages vshard.Page[]
---@param deadline number
---@return vshard.MapFailure?
function Scan:gather(pages, deadline)
    while true do
        local awaited
        for i, page in ipairs(pages) do
            local future = page.future --[[@as vshard.Future]]
            if not future.outcome then
                awaited = awaited or i
            else
                local err, kind = failure_of(future)
                if err then
                    return { target = i, err = err, kind = kind }
                end
            end
        end
        if not awaited then
            return nil
        elseif host.clock() >= deadline then
            pages[awaited].future.link:probe()
            return { target = awaited, err = errors.make(host.reply_timeout()), kind = 'timed_out' }
        end
        self.cond:wait(deadline - host.clock())
        host.check_cancelled()
    end
end

---Gives up the first pages, and what they have received.
function Scan:discard()
    for _, page in ipairs(self.pages) do
        if page.future then
            page.future:discard()
            page.future = nil
        end
        if page.opts and page.opts.buffer then
            page.opts.buffer:reset()
        end
    end
end

---Adds the first request to a replicaset. It does not yield.
---@param page vshard.Page
function Scan:add(page)
    self.pages[#self.pages + 1] = page
    self:try_to_send(page, true)
end

---Whether the first pages have all returned values under the router's last view.
---@private
---@param deadline number
---@return boolean
function Scan:is_served_by_last_view(deadline)
    local pages = self.pages
    for _, page in ipairs(pages) do
        if not page.future then
            return false
        end
    end
    if not self.view or self.view.count ~= #pages or self:gather(pages, deadline) then
        return false
    end
    -- An instance that has no views raises an error too, which only a listing tells from others.
    for _, page in ipairs(pages) do
        if page.future.outcome ~= 'values' then
            return false
        end
    end
    return true
end

---@private
---@param start function
---@param job function
---@param replicasets string|string[]
---@param deadline number
---@return any err
function Scan:run(start, job, replicasets, deadline)
    local functions = functions_of(self.router)
    return (select(2, driver.run(start(functions, job, self, replicasets, deadline))))
end

---Waits for the first pages of all replicasets. Unless it fails, each has a future that is ready.
---@param deadline number
---@return any err
function Scan:begin(deadline)
    if self:is_served_by_last_view(deadline) then
        return nil
    end
    local ids = {}
    for i, page in ipairs(self.pages) do
        ids[i] = page.replicaset_id
    end
    -- `Reader::begin` in src/router/view/mod.rs.
    local function read(parts)
        self:discard()
        local view = { shares = {}, count = #parts, config = self.router.config }
        for i, part in ipairs(parts) do
            view.shares[ids[i]] = { name = part.name, buckets = part.buckets }
            self:send(self.pages[i], part.link, part.name, part.buckets)
        end
        self.view, self.router.view = view, view
        return self:gather(self.pages, deadline)
    end
    self:discard()
    local err = self:run(native.begin_scan, read, ids, deadline)
    if err then
        self:discard()
    end
    return err
end

---Sends a later request to a replicaset, once the scan has begun. It does not yield.
---@param page vshard.Page
function Scan:request(page)
    self:try_to_send(page)
end

---Waits for a page from `request`. Unless it fails, the page has a future that is ready.
---@param page vshard.Page
---@param deadline number
---@return any err
function Scan:await(page, deadline)
    if page.future and not self:gather({ page }, deadline) then
        return nil
    end
    local share = self.view.shares[page.replicaset_id]
    -- `Reader::resume` in src/router/view/mod.rs.
    local function read(link)
        if page.future then
            page.future:discard()
        end
        self:send(page, link, share.name, share.buckets)
        return self:gather({ page }, deadline)
    end
    return self:run(native.resume_scan, read, page.replicaset_id, deadline)
end

return Scan
