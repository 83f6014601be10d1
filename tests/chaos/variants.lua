-- The kinds of cluster that a round can run on.

local masters = require('chaos.masters')

local major, minor = _TARANTOOL:match('^(%d+)%.(%d+)')

local ALL = {
    { name = 'memtx' },
    { name = 'vinyl', engine = 'vinyl' },
    { name = 'fixed', masters = masters.fixed },
    { name = 'mvcc', config = { memtx_use_mvcc_engine = true }, since = { 2, 10 } },
    -- Three instances are the fewest that can elect a leader with one of them down.
    { name = 'elections', masters = masters.elected, sizes = { 3, 3, 3 }, since = { 2, 10 } },
}

-- `usable` is a list; `all` is by name.
local variants = { all = {}, usable = {} }

for _, variant in ipairs(ALL) do
    local since = variant.since or { 0, 0 }
    variant.masters, variant.sizes = variant.masters or masters.auto, variant.sizes or { 2, 2, 3 }
    variants.all[variant.name] = variant
    if major * 100 + minor >= since[1] * 100 + since[2] then
        table.insert(variants.usable, variant)
    else
        local text = 'the variant %s needs Tarantool %d.%d'
        variant.lack = text:format(variant.name, unpack(since))
    end
end

-- Seeds in a row take the variants in turn.
function variants.of_seed(seed)
    return variants.usable[(seed - 1) % #variants.usable + 1]
end

return variants
