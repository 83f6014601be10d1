-- `vshard.hash`: the hashes from which a key's bucket is taken.

local keys = require('vshard.router.keys')
local native = require('vshard.native')

local hash = {}

---@param key any A value, or an array of values.
---@return integer
function hash.strcrc32(key)
    return native.hash(keys.as_text(key))
end

---@param key any A value, or an array of values.
---@return integer
function hash.mpcrc32(key)
    return native.hash(keys.as_msgpack(key))
end

return hash
