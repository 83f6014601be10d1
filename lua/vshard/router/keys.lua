-- The bytes that are hashed for a sharding key: a value, or an array of values.

local host = require('vshard.host')

---@param spell fun(part: any): string For any value but a string, which stands for itself.
---@return fun(key: any): string
local function speller(spell)
    return function(key)
        if type(key) == 'string' then
            return key
        elseif type(key) ~= 'table' or (host.is_opaque and host.is_opaque(key)) then
            return spell(key)
        end
        local first = rawget(key, 1)
        if type(first) ~= 'nil' and type(rawget(key, 2)) == 'nil' and not getmetatable(key) then
            return type(first) == 'string' and first or spell(first)
        end
        local parts = {}
        for i, part in ipairs(key) do
            parts[i] = type(part) == 'string' and part or spell(part)
        end
        return table.concat(parts)
    end
end

return { as_text = speller(host.key_as_text), as_msgpack = speller(host.key_as_msgpack) }
