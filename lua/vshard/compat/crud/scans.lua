-- A router's side of crud's `select`, `pairs`, `count`, `len`, `min` and `max` over all
-- replicasets. crud sends each replicaset an async request before it waits for any, so the first
-- wait can have them all answered under one view. `storage.lua` serves them.

local errors = require('vshard.error')
local host = require('vshard.host')
local plans = require('vshard.compat.crud.plans')
local reload = require('vshard.reload')
local wire = require('vshard.compat.crud.wire')

local ENTRY, SELECT = wire.ENTRY, '_crud.select_on_storage'
-- Where a select's arguments have its conditions and its options. All its requests share both.
local SELECT_CONDITIONS, SELECT_OPTIONS = 5, 6
-- An instance that had no views is asked again after this many seconds.
local RECHECK_PAUSE = 10

---@type table<string, vshard.ScanMode>
local MODES = {
    callrw = { is_write = true },
    callro = {},
    callbro = { is_balanced = true },
    callre = { prefers_replica = true },
    callbre = { prefers_replica = true, is_balanced = true },
}

---Why a router's scans go without views.
---@alias vshard.Viewless { link: vshard.Link, reason: string, recheck_at: number }

---@class vshard.CrudScan: vshard.Scan
---@field pages vshard.CrudPage[]
---@field state? 'begun'|'direct'
---@field err? any

---What crud takes for a future.
---@class vshard.CrudPage: vshard.Page
---@field scan vshard.CrudScan
---@field is_later? boolean
---@field replicaset vshard.Replicaset
---@field direct vshard.DirectMethod
---@field err? any Why a direct request has no future.
local Page = reload.class('CrudPage')

---@type table<table, vshard.CrudScan> By a table that its requests share. crud holds the futures.
local open = reload.keep('compat.crud.scans', setmetatable({}, { __mode = 'kv' }))

function Page:send_directly()
    self.future, self.err = self.direct(self.replicaset, nil, ENTRY, self.args, self.opts)
end

---@param scan vshard.CrudScan
---@return vshard.Link? link To an instance that cannot serve it under a view.
---@return string? reason
local function find_unsupported(scan)
    if scan.unsupported then
        return scan.unsupported, 'runs upstream or an earlier release'
    end
    for _, page in ipairs(scan.pages) do
        local future = page.future
        local err = future and future.outcome == 'raised' and errors.make(future.value)
        if
            future
            and err
            and errors.name_of(errors.from_string(err.message)) == 'CRUD_UNGUARDED'
        then
            return future.link, 'has a crud other than 1.7'
        end
    end
end

---@param scan vshard.CrudScan
---@param deadline number
local function begin(scan, deadline)
    scan.state, scan.err = 'begun', 'the scan was cut short'
    scan.err = scan:begin(deadline)
    local link, reason = find_unsupported(scan)
    if link then
        reason = ('instance %s %s'):format(link.instance.label, reason)
        scan.router.viewless =
            { link = link, reason = reason, recheck_at = host.clock() + RECHECK_PAUSE }
        scan:discard()
        scan.state, scan.err = 'direct', nil
        for _, page in ipairs(scan.pages) do
            page:send_directly()
        end
    elseif not scan.err then
        scan.router.viewless = nil
    end
end

---@param timeout? number
---@return any, any
function Page:wait_result(timeout)
    local scan, deadline = self.scan, host.clock() + math.min(timeout or host.FOREVER, host.FOREVER)
    if not scan.state then
        begin(scan, deadline)
    end
    if scan.state == 'direct' and self.future then
        return self.future:wait_result(math.max(deadline - host.clock(), 0))
    end
    local err = scan.err or self.err or self.is_later and scan:await(self, deadline)
    if err then
        return nil, wire.error(err)
    end
    return self.future:result()
end

---A `vshard.CrudHandler`. It returns a future even if nothing could be sent: crud takes a select
---with none for one that has no more rows.
---@type vshard.CrudHandler
return function(router, method, args, opts, _, replicaset, direct)
    if type(opts) ~= 'table' or not opts.is_async then
        return direct(replicaset, nil, ENTRY, args, opts)
    end
    local key = args[2] == SELECT and args[SELECT_OPTIONS] or opts
    local scan = open[key]
    if not scan then
        local most_rows = args[2] == SELECT and plans.most_rows(args[SELECT_CONDITIONS])
        local command = most_rows and most_rows <= key.limit and 'view_crud_once' or 'view_crud'
        scan = router:new_scan(MODES[method], command) --[[@as vshard.CrudScan]]
        local viewless = router.viewless
        if viewless and viewless.link.state == 'open' and host.clock() < viewless.recheck_at then
            scan.state = 'direct'
        end
        open[key] = scan
    end
    local page = setmetatable({
        scan = scan,
        replicaset = replicaset,
        replicaset_id = replicaset.id,
        args = args,
        opts = opts,
        direct = direct,
        is_later = scan.state == 'begun',
    }, Page)
    if scan.state == 'direct' then
        page:send_directly()
    elseif page.is_later then
        -- crud puts the next replicaset's cursor in the same table, and this may be sent again.
        args[SELECT_OPTIONS] = table.copy(key) ---@diagnostic disable-line: undefined-field
        scan:request(page)
    else
        scan:add(page)
    end
    return page
end
