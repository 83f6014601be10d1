-- A router's hook on the requests of the crud package. crud sends each one to a replicaset object,
-- as a call of `ENTRY` with the arguments `{user, function, ...}`. Here a request is given to the
-- handler of its function. A crud of another version, and any other request, is left alone.

local batch = require('vshard.compat.crud.batch')
local by_key = require('vshard.compat.crud.by_key')
local native = require('vshard.native')
local plans = require('vshard.compat.crud.plans')
local scans = require('vshard.compat.crud.scans')
local wire = require('vshard.compat.crud.wire')

local crud = {}

crud.ENTRY = wire.ENTRY

---Answers for one method of a replicaset object, even of one that is outdated. `bucket` is present
---if crud chose the replicaset by that bucket. `direct` makes the call as if there were no hook.
---@alias vshard.CrudHandler
---| fun(router: vshard.Router, method: string, args: any[], opts: any, bucket: integer?,
---replicaset: vshard.Replicaset, direct: vshard.DirectMethod): any, any

---@alias vshard.DirectMethod
---| fun(replicaset: vshard.Replicaset, object: nil, func: string, args: any, opts: any): any, any

---@type table<string, vshard.CrudHandler> By crud's function.
local HANDLERS = {
    ['_crud.get_on_storage'] = by_key.read_row,
    ['_crud.locate_on_storage'] = by_key.read_row,
    ['_crud.insert_many_on_storage'] = batch,
    ['_crud.replace_many_on_storage'] = batch,
    ['_crud.upsert_many_on_storage'] = batch,
    ['_crud.select_on_storage'] = scans,
    ['_crud.count_on_storage'] = scans,
    ['_crud.len_on_storage'] = scans,
    ['_crud.get_border_on_storage'] = scans,
}

for name in pairs(wire.ROW_WRITES) do
    HANDLERS[name] = by_key.write_row
end

---@type table<string, vshard.CrudHandler> These come first for a request that has a bucket.
local HANDLERS_BY_KEY = {
    ['_crud.select_on_storage'] = by_key.select,
    ['_crud.count_on_storage'] = by_key.count,
}

---The version of the crud that this process has loaded, if it has.
---@return string?
function crud.version()
    local version = package.loaded['crud.version']
    return type(version) == 'string' and version or package.loaded.crud and 'unknown' or nil
end

local recognised

---@return boolean
function crud.is_recognised()
    local version = package.loaded['crud.version']
    if version ~= recognised and type(version) == 'string' and version:find('^1%.7%.%d') then
        recognised = version
    end
    return version ~= nil and version == recognised
end

-- No request names its bucket in one way, and a select names none. But crud sends such a request
-- right after `route`, with at most one `routeall` and no yield in between. It begins any other
-- with two of `routeall`.
---@type { bucket: integer?, thread: thread?, listings: integer }
local last_route = require('vshard.reload').keep('compat.crud.last_route', { listings = 0 })

---@param bucket integer
function crud.note_route(bucket)
    last_route.bucket, last_route.thread, last_route.listings = bucket, coroutine.running(), 0
end

---crud shows only the field `err` of an error from `route`.
---@param err any
---@return any
function crud.explained(err)
    if crud.is_recognised() then
        err.err = err.message
    end
    return err
end

function crud.note_routeall()
    last_route.listings = last_route.listings + 1
    if crud.is_recognised() then
        plans.follow()
        -- `crud.schema` lists every space that this table lacks.
        local hidden = require('crud.schema').system_spaces
        for _, name in ipairs(native.RECEIPT_SPACES) do
            hidden[name] = true
        end
    end
end

---@type table<table, integer> By the options of a select, which all its pages share.
local bucket_of_pages = setmetatable({}, { __mode = 'k' })

---@param args any[]
---@return integer?
local function take_bucket(args)
    local is_fresh = last_route.listings <= 1 and last_route.thread == coroutine.running()
    local bucket = is_fresh and last_route.bucket or nil
    last_route.bucket, last_route.thread = nil, nil
    local options = args[2] == '_crud.select_on_storage' and args[6]
    if type(options) ~= 'table' then
        return bucket
    elseif bucket_of_pages[options] == nil then
        bucket_of_pages[options] = bucket or 0
    end
    return bucket_of_pages[options] > 0 and bucket_of_pages[options] or nil
end

---The handler of a call on a replicaset object, if it has one, and the call's bucket.
---@param func any
---@param args any
---@return vshard.CrudHandler?, integer?
function crud.handler_of(func, args)
    if func == crud.ENTRY and type(args) == 'table' and crud.is_recognised() then
        local bucket = take_bucket(args)
        return bucket and HANDLERS_BY_KEY[args[2]] or HANDLERS[args[2]], bucket
    end
end

return crud
