-- The host interface on Tarantool's own fibers, log and codecs.

local ffi = require('ffi')
local fiber = require('fiber')
local json = require('json').new()
local log = require('log')

json.cfg({ encode_use_tostring = true, encode_invalid_numbers = true })

local host = {
    is_tarantool = true,
    NULL = box.NULL,
    wire = require('vshard.host.tarantool_wire'),
    clock = fiber.clock,
    cond = fiber.cond,
    sleep = fiber.sleep,
    iowait = require('socket').iowait,
    check_cancelled = fiber.testcancel,
    unpack = unpack,
    to_json = json.encode,
    from_json = json.decode,
    key_as_text = tostring,
    key_as_msgpack = require('msgpackffi').encode,
}

local TRUNCATE = { truncate = true }

---@param name string
---@param fn function
---@param ... any
---@return any fiber
function host.spawn(name, fn, ...)
    local spawned = fiber.new(fn, ...)
    spawned:name(name, TRUNCATE)
    return spawned
end

---@param level 'info'|'warn'|'error'
---@param line string
function host.log(level, line)
    log[level]('%s', line)
end

---@param value any
---@return boolean
function host.is_null(value)
    return value == nil
end

---@param value any
---@return any
function host.lower(value)
    if type(value) ~= 'cdata' then
        return value
    end
    return value ~= nil and (tonumber(value) or value) or nil
end

---@param value any
---@return boolean
function host.is_box_error(value)
    return type(value) == 'cdata' and ffi.istype('struct error', value)
end

---@param code integer
---@param message? string
---@return any
function host.client_error(code, message)
    return box.error.new(message and { code = code, reason = message } or code)
end

return host
