-- The public functions on buckets. Wrong arguments raise an error; a refusal is `nil, err`.

local breathe = require('vshard.storage.bucket.breathe')
local buckets = require('vshard.storage.bucket.records')
local consts = require('vshard.consts')
local driver = require('vshard.driver')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local parallel = require('vshard.parallel')
local receipt_spaces = require('vshard.storage.bucket.rows.receipt_spaces')
local refs = require('vshard.storage.bucket.refs')
local rows = require('vshard.storage.bucket.rows')
local state = require('vshard.storage.state')

local DEFAULT_REF_TIMEOUT = 300

local map_mt = { __serialize = 'mapping' }

---@param is_right any
---@param usage string
local function check_usage(is_right, usage)
    if not is_right then
        error('Usage: vshard.storage.' .. usage, 0)
    end
end

---@param job function
---@param ... any
---@return true?, vshard.Error?
local function attempt(job, ...)
    local ok, err = pcall(job, ...)
    if not ok then
        return nil, errors.make(err)
    end
    return true
end

local api = {}

for suffix, is_write in pairs({ ro = false, rw = true }) do
    api['bucket_ref' .. suffix] = function(id)
        return refs.take_patiently(id, is_write)
    end
    api['bucket_unref' .. suffix] = function(id)
        return refs.drop(id, is_write)
    end
end

---@param id integer
---@param mode 'read'|'write'
---@return true?, vshard.Error?
function api.bucket_ref(id, mode)
    return refs.take_patiently(id, refs.is_write(mode))
end

---@param id integer
---@param mode 'read'|'write'
---@return true?, vshard.Error?
function api.bucket_unref(id, mode)
    return refs.drop(id, refs.is_write(mode))
end

---The bucket's record if there is one, and an error if it cannot be read here.
---@param id integer
---@return table?, vshard.Error?
function api.bucket_stat(id)
    check_usage(type(id) == 'number', 'bucket_stat(bucket_id)')
    refs.await_opening()
    -- A router takes an `active` record for a route.
    local stat = not buckets.is_withheld(id) and buckets.get(id) and buckets.space():get(id):tomap()
        or nil
    if stat and native.statuses[stat.status].is_moving and state.core:is_busy(id) then
        stat.is_transfering = true
    end
    local refusal = refs.refusal(id, false)
    return stat, refusal
end

---Runs one of the protocols on a bucket.
---@param method string
---@param id number
---@param ... any
---@return true?, vshard.Error?
local function run(method, id, ...)
    if not buckets.is_id(id) then
        return nil, refs.refusal(id, false)
    end
    local _, err = driver.finish(state.core[method](state.core, id, ...))
    if err then
        return nil, errors.make(err)
    end
    return true
end

---It joins the caller's transaction, like `bucket_unpin`.
---@param id integer
---@return true?, vshard.Error?
function api.bucket_pin(id)
    check_usage(type(id) == 'number', 'bucket_pin(bucket_id)')
    return run('set_pin', id, true)
end

---@param id integer
---@return true?, vshard.Error?
function api.bucket_unpin(id)
    check_usage(type(id) == 'number', 'bucket_unpin(bucket_id)')
    return run('set_pin', id, false)
end

---@param id integer
---@param destination string
---@param opts? table<'timeout'|'ref_timeout'|'chunk_timeout'|'sync_timeout', number>
---@return true?, vshard.Error?
function api.bucket_send(id, destination, opts)
    local usage, seconds = 'bucket_send(bucket_id, destination[, {timeout = seconds}])', {}
    opts = host.lower(opts) or {}
    check_usage(type(id) == 'number' and type(destination) == 'string', usage)
    check_usage(type(opts) == 'table', usage)
    for _, key in ipairs({ 'timeout', 'ref_timeout', 'chunk_timeout', 'sync_timeout' }) do
        local value = host.lower(opts[key])
        check_usage(value == nil or type(value) == 'number' and value == value, usage)
        seconds[key] = value and math.min(value, host.FOREVER)
    end
    seconds.drain_timeout =
        math.min(seconds.ref_timeout or DEFAULT_REF_TIMEOUT, seconds.timeout or math.huge)
    seconds.turn_timeout = seconds.drain_timeout
    -- In a fiber of its own, no cancellation of the caller can fail one of its writes.
    local _, failures = parallel({ id }, function()
        return run('send', id, destination, seconds)
    end)
    if failures[1] then
        return nil, errors.make(failures[1])
    end
    return true
end

---Every row of a bucket, as pairs of a space's name and its rows.
---@param id integer
---@return table?, vshard.Error?
function api.bucket_collect(id)
    check_usage(type(id) == 'number', 'bucket_collect(bucket_id)')
    refs.await_opening()
    local refusal = refs.refusal(id, false)
    if refusal then
        return nil, refusal
    end
    refs.take(id, false)
    local data = {}
    local ok, err = attempt(function()
        for _, space in ipairs(rows.spaces()) do
            if not receipt_spaces.includes(space) then
                table.insert(data, { space.name, rows.select(space, id) })
            end
        end
    end)
    refs.drop(id, false)
    if not ok then
        return nil, err
    end
    return data
end

---@param first integer
---@param count? integer
---@return true?, any
function api.bucket_force_create(first, count)
    count = host.lower(count) or 1
    local is_whole = type(first) == 'number' and type(count) == 'number' and count % 1 == 0
    check_usage(is_whole, 'bucket_force_create(first_bucket_id[, count])')
    local _, err = driver.finish(state.core:serve('bucket_force_create', 0, first, count))
    if err then
        return nil, err
    end
    return true
end

---@param ok? true
---@param err? vshard.Error
local function raise_failure(ok, err)
    if not ok then
        error(errors.name_of(err) and err or errors.describe(err), 0)
    end
end

---Deletes a bucket's record, and leaves its rows.
---@param id integer
---@return true
function api.bucket_force_drop(id)
    check_usage(type(id) == 'number', 'bucket_force_drop(bucket_id)')
    if buckets.get(id) then
        raise_failure(run('force_drop', id))
    end
    return true
end

---Deletes the rows of a bucket that is garbage or has no record.
---@param id integer
---@param opts? { force: boolean? } With `force`, of any bucket.
function api.bucket_delete_garbage(id, opts)
    opts = host.lower(opts) or {}
    check_usage(
        type(id) == 'number' and id % 1 == 0 and type(opts) == 'table',
        'bucket_delete_garbage(bucket_id[, opts])'
    )
    raise_failure(run('delete_rows', id, host.lower(opts.force) and true or false))
end

---@return integer
function api.buckets_count()
    return buckets.count()
end

---@param id? integer By default, all.
---@return table<integer, table>
function api.buckets_info(id)
    local infos, space = setmetatable({}, map_mt), buckets.space()
    if not space then
        return infos
    end
    for _, tuple in space:pairs(host.lower(id)) do
        local bucket = tuple[1]
        local record = buckets.get(bucket) --[[@as vshard.Record]]
        local access = buckets.look_up_access(bucket)
        local reads, writes = buckets.reads[bucket] or 0, buckets.writes[bucket] or 0
        infos[bucket] = {
            id = bucket,
            status = record.status,
            destination = record.destination,
            generation = record.generation,
            ref_ro = reads > 0 and reads or nil,
            ref_rw = writes > 0 and writes or nil,
            ro_lock = access < buckets.READ or nil,
            rw_lock = access < buckets.WRITE or nil,
        }
        breathe()
    end
    return infos
end

---The writable buckets: all of them, or with `opts` one page and where the next begins.
---@param opts? { from: integer }
---@return table
function api.buckets_discovery(opts)
    local space, ids, next_from = buckets.space(), {}, nil
    local room = opts ~= nil and consts.BUCKET_CHUNK_SIZE or math.huge
    if space then
        for _, tuple in space:pairs(opts ~= nil and opts.from or nil, { iterator = 'GE' }) do
            local traits = native.statuses[tuple[2]]
            if traits and traits.is_writable and not buckets.withheld[tuple[1]] then
                ids[#ids + 1] = tuple[1]
            end
            room = room - 1
            if room == 0 then
                next_from = tuple[1] + 1
                break
            end
            breathe()
        end
    end
    return opts ~= nil and { buckets = ids, next_from = next_from } or ids
end

---@return table<integer, any> spaces By id.
function api.sharded_spaces()
    local spaces = {}
    for _, space in ipairs(rows.usable_spaces()) do
        spaces[space.id] = not receipt_spaces.includes(space) and space or nil
    end
    return spaces
end

return api
