-- Declares tests and checks their claims. A suite is a file of `t.test(sentence, fn)` calls.

local clock = require('clock')
local fiber = require('fiber')
local json = require('json').new()

json.cfg({ encode_use_tostring = true, encode_invalid_numbers = true })

local t = {}

local SKIP = {}
local tests = {}
local cleanups = {}

local function show(value)
    local ok, text = pcall(json.encode, value)
    return ok and text or tostring(value)
end

local function same(a, b)
    if type(a) ~= 'table' or type(b) ~= 'table' then
        return a == b
    end
    for key, value in pairs(a) do
        if not same(value, b[key]) then
            return false
        end
    end
    for key, value in pairs(b) do
        if a[key] == nil and value ~= nil then
            return false
        end
    end
    return true
end

local function fail(note, format, ...)
    error((note and show(note) .. ': ' or '') .. format:format(...), 3)
end

t.show = show

function t.test(name, fn)
    table.insert(tests, { name = name, fn = fn })
end

function t.skip(reason)
    error({ [SKIP] = reason })
end

-- The value of an environment variable that the test cannot run without.
function t.needs(variable)
    local value = os.getenv(variable)
    if value == nil or value == '' then
        t.skip(variable .. ' is not set')
    end
    return value
end

-- Runs `fn` when the current test ends, however it ends. It is told whether the test failed.
function t.defer(fn)
    table.insert(cleanups, fn)
end

function t.ok(value, note)
    if value == nil or value == false then
        fail(note, 'expected a true value, got %s', tostring(value))
    end
    return value
end

function t.eq(actual, expected, note)
    if not same(actual, expected) then
        fail(note, 'expected %s, got %s', show(expected), show(actual))
    end
end

function t.contains(text, part, note)
    if not tostring(text):find(part, 1, true) then
        fail(note, 'expected %s in %s', show(part), show(tostring(text)))
    end
end

function t.lacks(text, part, note)
    if tostring(text):find(part, 1, true) then
        fail(note, 'did not expect %s in %s', show(part), show(tostring(text)))
    end
end

-- Checks that `fn(...)` raises an error that contains `part`, and returns the error.
function t.throws(part, fn, ...)
    local ok, err = pcall(fn, ...)
    if ok then
        fail(nil, 'expected an error with %s', show(part))
    end
    t.contains(err, part)
    return err
end

-- Retries `fn` until it returns a true value without raising, and returns that value.
function t.wait(what, fn, timeout)
    local deadline = clock.monotonic() + (timeout or 30)
    while true do
        local ok, value, detail = pcall(fn)
        if ok and value ~= nil and value ~= false then
            return value
        end
        if clock.monotonic() > deadline then
            fail(nil, 'gave up waiting for %s: %s', what, show(ok and detail or value))
        end
        fiber.sleep(0.01)
    end
end

local function run_one(test)
    local ok, err = xpcall(test.fn, function(raised)
        if type(raised) == 'table' and raised[SKIP] then
            return raised
        end
        return debug.traceback(type(raised) == 'table' and show(raised) or tostring(raised), 2)
    end)
    local reason = not ok and type(err) == 'table' and err[SKIP]
    while #cleanups > 0 do
        local cleaned, cleanup_err = pcall(table.remove(cleanups), not ok and not reason)
        if ok and not cleaned then
            ok, err = false, cleanup_err
        end
    end
    if reason then
        return 'skipped', reason
    end
    return ok and 'passed' or 'failed', err
end

-- Runs the declared tests whose names contain `filter`, and prints one line for each.
function t.run(filter)
    for _, test in ipairs(tests) do
        if test.name:find(filter or '', 1, true) then
            local started = clock.monotonic()
            local outcome, detail = run_one(test)
            print(('%-7s %s (%.1f s)'):format(outcome, test.name, clock.monotonic() - started))
            if outcome ~= 'passed' then
                print('        ' .. tostring(detail):gsub('\n', '\n        '))
            end
            io.stdout:flush()
        end
    end
end

return t
