-- crud's requests about one bucket, made as routed calls. So they follow the bucket, and hold a
-- reference to it even where crud takes none: on memtx, on an instance that has seen no transfer.

local Future = require('vshard.cluster.future')
local call = require('vshard.cluster.call')
local errors = require('vshard.error')
local host = require('vshard.host')
local native = require('vshard.native')
local wire = require('vshard.compat.crud.wire')

local ENTRY = wire.ENTRY

-- A select with no timeout waits for its rows without end, but only this long for an instance.
local PATIENCE = 2

local TRUE, SHORT_ARRAY = 0xc3, 0x90

local by_key = {}

---@param link vshard.Link
---@param request vshard.Request
---@param deadline number
---@return vshard.Outcome, any
local function send_plainly(link, request, deadline)
    local timeout = math.max(deadline - host.clock(), 0)
    return link:call(ENTRY, request.args, request.bucket, false, timeout)
end

---@param router vshard.Router
---@param method string
---@param bucket integer
---@param args any[]
---@param opts table
---@param is_write boolean
---@return any, any
local function route(router, method, bucket, args, opts, is_write)
    -- With `mode = 'write'`, crud reads from the master.
    if method == 'callrw' and not is_write then
        return router:read_with(method, bucket, ENTRY, args, opts, send_plainly)
    elseif is_write and router.config.options.crud_retry then
        opts = { timeout = opts.timeout, retry = true }
    end
    return router[method](router, bucket, ENTRY, args, opts)
end

---After any error, a timeout included, crud sends the same table of arguments once more.
---@type table<table, { bucket: integer, err: any, may_repeat: boolean }>
local failed = setmetatable({}, { __mode = 'k' })

---@param result any Null, rather than nil, if the error is that of crud's own function.
---@param err any
---@return boolean
local function may_write_again(result, err)
    local failure = errors.name_of(err) == 'MISSING_MASTER' and 'unsent' or call.failure_of(err)
    return type(result) == 'nil' and native.retry(failure, true, true, 1) ~= 'return'
end

---@param is_write boolean
---@return vshard.CrudHandler
local function one_row(is_write)
    return function(router, method, args, opts, bucket, replicaset, direct)
        if not bucket then
            local first = failed[args]
            if not first then
                return direct(replicaset, nil, ENTRY, args, opts)
            elseif not (first.may_repeat and router.config and router.is_enabled) then
                return nil, first.err
            end
            bucket = first.bucket
        end
        local result, err = route(router, method, bucket, args, opts, is_write)
        if err == nil then
            return result
        end
        local may_repeat = not is_write or may_write_again(result, err)
        failed[args] = { bucket = bucket, err = err, may_repeat = may_repeat }
        return nil, err
    end
end

by_key.read_row, by_key.write_row = one_row(false), one_row(true)

---@type vshard.CrudHandler
function by_key.count(router, method, args, _, bucket)
    ---@cast bucket integer
    return wire.future(function(timeout)
        local count, err = route(router, method, bucket, args, { timeout = timeout }, false)
        return err == nil and { count } or nil, err
    end)
end

---Leaves the values of a routed call in the buffer as those of a direct call. A refusal or a
---failure is taken out of it instead, and returned.
---@param buffer any
---@return any[]?
local function unwrap(buffer)
    local msgpack = require('msgpack')
    local count, first = msgpack.decode_array_header(buffer.rpos, buffer:size())
    local bytes = require('ffi').cast('uint8_t *', first)
    if bytes[0] == TRUE then
        bytes[0], buffer.rpos = SHORT_ARRAY + count - 1, require('ffi').cast('char *', first)
        return nil
    end
    local values = msgpack.decode(buffer.rpos, buffer:size())
    buffer.rpos = buffer.wpos
    return values
end

---One page. Its cursor is a row, so the next page can come from the bucket's next owner.
---@type vshard.CrudHandler
function by_key.select(router, method, args, opts, bucket)
    ---@cast bucket integer
    local delivery = { buffer = opts.buffer, skip_header = true }
    return wire.future(function(timeout)
        local function send(link, _, deadline)
            local future = Future.start(link, {
                func = ENTRY,
                args = args,
                bucket = bucket,
                opts = delivery,
                deadline = deadline,
            })
            link:wait_on(future, timeout and deadline or host.clock() + host.FOREVER)
            if future.outcome ~= 'values' then
                return future.outcome, future.value
            end
            local refusal = unwrap(delivery.buffer)
            return refusal and 'values' or 'result', refusal or delivery.buffer:size()
        end
        return router:read_with(
            method,
            bucket,
            ENTRY,
            args,
            { timeout = timeout or PATIENCE },
            send
        )
    end)
end

return by_key
