-- Flattens the outcome of a call into facts, `path -> text`, that two processes can compare.
-- What may differ by design is left out: wording, source positions, addresses and timings.

local ffi = require('ffi')
local json = require('json')
local msgpack = require('msgpack')

local facts = {}

-- Errors that the samples raise carry this word, and it has to reach the caller.
local USER_WORD = 'boom'
local WORDING = { message = true, details = true, reason = true, activity = true }
local MEASURED = {
    lag = true,
    idle = true,
    network_timeout = true,
    status_idx = true,
    lsn = true,
    timestamp = true,
}

local function wording(text)
    return tostring(text):find(USER_WORD) and 'text with ' .. USER_WORD or 'text'
end

local function scalar(value)
    if type(value) == 'number' then
        return value ~= value and 'nan' or ('%.17g'):format(value)
    elseif type(value) == 'string' then
        local text = value:gsub('127%.%d+%.%d+%.%d+:%d+', 'ADDRESS')
        return #text > 200 and ('%d bytes'):format(#text) or ('%q'):format(text)
    elseif type(value) == 'cdata' then
        return ('%s %s'):format(ffi.typeof(value), value)
    end
    return (type(value) == 'boolean') and tostring(value) or type(value)
end

-- Objects are told by their methods, and described by who they are.
local function object(value)
    if type(value) == 'userdata' then
        return tostring(value):find('request') and 'future' or nil
    elseif type(value) ~= 'table' or getmetatable(value) == nil then
        return nil
    elseif value.wait_result then
        return 'future'
    elseif value.map_call then
        return 'replicaset ' .. value.id
    elseif value.safe_uri then
        return 'replica ' .. value.id
    elseif value.routeall then
        return 'router ' .. value.name
    elseif value.eval then
        return 'net.box connection'
    end
end

local describe

local function describe_table(out, path, value)
    local meta = getmetatable(value) or {}
    local is_error = type(value.type) == 'string' and value.message ~= nil
    out[path] = type(meta.__serialize) == 'string' and 'table ' .. meta.__serialize or 'table'
    if is_error then
        out[path] = pcall(json.decode, tostring(value)) and 'error printed as JSON' or 'error'
    end
    for key, item in pairs(value) do
        local item_path = path
            .. (type(key) == 'string' and '.' .. key or '[' .. scalar(key) .. ']')
        if key == 'alerts' then
            for _, alert in ipairs(item) do
                out[item_path .. '.' .. alert[1]] = wording(alert[2])
            end
        elseif WORDING[key] and type(item) == 'string' then
            out[item_path] = wording(item)
        elseif MEASURED[key] or key == 'trace' then
            out[item_path] = type(item)
        else
            describe(out, item_path, item)
        end
    end
end

function describe(out, path, value)
    local identity = object(value)
    if identity then
        out[path] = identity
    elseif box.tuple.is(value) then
        describe(out, path, value:totable())
        out[path] = 'tuple'
    elseif type(value) == 'cdata' and ffi.istype('struct error', value) then
        describe(out, path, value:unpack())
        out[path] = 'box.error'
    elseif msgpack.is_object and msgpack.is_object(value) then
        describe(out, path, value:decode())
        out[path] = 'msgpack object'
    elseif type(value) == 'table' then
        describe_table(out, path, value)
    else
        out[path] = scalar(value)
    end
end

-- The facts about what `pcall` returned.
function facts.of(ok, ...)
    local out = {}
    if ok then
        out.count = tostring(select('#', ...))
        for i = 1, select('#', ...) do
            describe(out, tostring(i), (select(i, ...)))
        end
    elseif type((...)) == 'string' then
        out.raised = wording(...)
    else
        describe(out, 'raised', (...))
    end
    return out
end

return facts
