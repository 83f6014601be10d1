-- Records, on a node, what calls return. Every record has a label, `owner.name: case`, by which
-- it is matched with the same call on the other implementation.

local facts = require('compat.facts')
local t = require('harness.test')

local probe = {}

local records

local function record(label, ok, ...)
    assert(records[label] == nil, 'two probes are called ' .. label)
    records[label] = facts.of(ok, ...)
    if ok then
        return ...
    end
end

-- Records `fn(...)`, and returns its results unless it raised.
function probe.see(label, fn, ...)
    return record(label, pcall(fn, ...))
end

local function recorder(owner, invoke)
    return setmetatable({}, {
        __index = function(_, name)
            return function(case, ...)
                return probe.see(('%s.%s: %s'):format(owner, name, case), invoke, name, ...)
            end
        end,
    })
end

-- `functions('router', m).route('a case', 1)` records `m.route(1)`.
function probe.functions(owner, module)
    return recorder(owner, function(name, ...)
        return module[name](...)
    end)
end

-- `methods('replicaset', o).connect('a case')` records `o:connect()`.
function probe.methods(owner, object)
    return recorder(owner, function(name, ...)
        return object[name](object, ...)
    end)
end

-- `fields('replica', o).id('a case')` records `o.id`.
function probe.fields(owner, object)
    return recorder(owner, function(name)
        return object[name]
    end)
end

-- Records the types of the results alone, for calls that return the time left.
function probe.types(label, fn, ...)
    local function types(...)
        local names = {}
        for i = 1, select('#', ...) do
            names[i] = type((select(i, ...)))
        end
        return unpack(names)
    end
    probe.see(label, function(...)
        return types(fn(...))
    end, ...)
end

-- Waits until a router knows every bucket and reports nothing amiss.
function probe.settle(router)
    t.wait('the router to settle', function()
        router:discovery_wakeup()
        local info = router:info()
        return info.bucket.unknown == 0 and info.status == 0, info
    end)
end

-- Runs one function of a file in `probes/` and returns its records.
function probe.run(file, name, ...)
    records = {}
    local ok, err = xpcall(require('compat.probes.' .. file)[name], debug.traceback, ...)
    assert(ok, err)
    return records
end

return probe
