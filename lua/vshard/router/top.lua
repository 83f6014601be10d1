-- `top_buckets()`: asks every instance afresh. The ranking comes from src/status/top.rs.

local errors = require('vshard.error')
local host = require('vshard.host')

local DEFAULTS = { by = 'bytes', limit = 10, timeout = 10 }
local IS_KEY = { bytes = true, rows = true, reads = true, writes = true }
local USAGE = "Usage: top_buckets([{by = 'bytes' | 'rows' | 'reads' | 'writes', "
    .. 'limit = a whole number above 0, timeout = seconds above 0}])'

---@class vshard.TopBucket
---@field id integer
---@field replicaset string
---@field rows? integer Absent, like the next two, for a hot bucket that is yet to be measured.
---@field bytes? integer
---@field age? number The size was exact at some moment within so many seconds.
---@field reads number A second, on all instances.
---@field writes number

---@param value any
---@return boolean
local function is_positive(value)
    return type(value) == 'number' and value > 0
end

---If some buckets could not be ranked, the error has the list of the others in `buckets`.
---@param router vshard.Router
---@param opts? { by: 'bytes'|'rows'|'reads'|'writes'?, limit: integer?, timeout: number? }
---@return vshard.TopBucket[]?, vshard.Error?
return function(router, opts)
    router:check_configured()
    local given, chosen = host.lower(opts), {}
    if given ~= nil and type(given) ~= 'table' then
        error(USAGE, 0)
    end
    for name, value in pairs(given or {}) do
        chosen[DEFAULTS[name] and name or error(USAGE, 0)] = host.lower(value)
    end
    setmetatable(chosen, { __index = DEFAULTS })
    local is_count = is_positive(chosen.limit) and math.min(chosen.limit, 2 ^ 32) % 1 == 0
    if not (IS_KEY[chosen.by] and is_count and is_positive(chosen.timeout)) then
        error(USAGE, 0)
    end
    local limit = math.floor(math.min(chosen.limit, router.config.options.bucket_count))
    local query = { by = chosen.by, limit = limit }
    local top, reason = router.cluster:survey(math.min(chosen.timeout, host.FOREVER), query)
    if not top then
        return nil, errors.new('ROUTER_IS_DISABLED', reason)
    elseif top.not_checked[1] then
        local err = errors.new('SIZES_UNKNOWN', table.concat(top.not_checked, '; '))
        err.buckets = top.buckets
        return nil, err
    end
    return top.buckets
end
