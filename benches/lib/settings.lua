-- What to run, from the command line and the environment.

local fio = require('fio')
local paths = require('harness.paths')

local settings = {}

---`defaults` is upstream once more, in a scenario that gives it better settings than its own.
---@alias bench.Side 'ours'|'upstream'|'defaults'|'previous'|'net.box'|'limit'

---@class bench.Settings
---@field scenarios string[]
---@field sides bench.Side[]
---@field runs table<bench.Side, boolean> the same as a set
---@field scale number
---@field rounds? integer
---@field seconds? number
---@field save? string
---@field scaled fun(size: number, least: integer?): integer

local USAGE = [[
Usage: tarantool benches/run.lua [OPTION ...] [SCENARIO ...]

  --rounds=N     rounds for each side, in place of each scenario's own number
  --seconds=S    the length of a timed round, in place of each scenario's own
  --scale=F      multiplies fibers, argument sizes, rows, buckets and replicasets (1)
  --sides=A,B    of ours, upstream, previous, net.box and limit (ours, upstream, limit;
                 net.box stands in for upstream unless VSHARD_UPSTREAM names its checkout;
                 previous is the last release, from `make previous` or VSHARD_PREVIOUS)
  --save=FILE    writes every sample as JSON, for benches/render.lua

Each option is also read from the environment, as BENCH_ROUNDS and so on.
Scenarios: %s]]

local OPTIONS = { 'rounds', 'seconds', 'scale', 'sides', 'save' }
local SIDES = { 'ours', 'upstream', 'previous', 'net.box', 'limit' }

---@param name string
---@return string?
local function getenv(name)
    local value = os.getenv(name)
    return value ~= '' and value or nil
end

---@param what string
---@param value string
---@param known string[]
---@return string
local function one_of(what, value, known)
    for _, candidate in ipairs(known) do
        if candidate == value then
            return value
        end
    end
    error(('unknown %s %q; choose from %s'):format(what, value, table.concat(known, ', ')), 0)
end

---@param name string
---@param text string?
---@return number?
local function positive(name, text)
    local number = tonumber(text or '')
    if text and not (number and number > 0 and number < math.huge) then
        error(('--%s needs a positive number, not %q'):format(name, text), 0)
    end
    return number
end

---@param scenarios string[]
---@return string
function settings.usage(scenarios)
    return USAGE:format(table.concat(scenarios, ' '))
end

---Raises a message for the user if an argument is wrong.
---@param args string[]
---@param scenarios string[] all that there are
---@return bench.Settings
function settings.parse(args, scenarios)
    local given, chosen = {}, {}
    for _, name in ipairs(OPTIONS) do
        given[name] = getenv('BENCH_' .. name:upper())
    end
    for _, argument in ipairs(args) do
        local name, value = argument:match('^%-%-([^=]*)=?(.*)')
        if name then
            given[one_of('option', name, OPTIONS)] = value
            if value == '' then
                error(('--%s needs a value, as in --%s=VALUE'):format(name, name), 0)
            end
        else
            table.insert(chosen, one_of('scenario', argument, scenarios))
        end
    end

    local has_upstream = getenv('VSHARD_UPSTREAM') ~= nil
    local listed = given.sides or has_upstream and 'ours,upstream,limit' or 'ours,net.box,limit'
    local sides, runs = {}, {}
    for side in (listed .. ','):gmatch('([^,]*),') do
        if not runs[one_of('side', side, SIDES)] then
            runs[side] = true
            table.insert(sides, side)
        end
    end
    if runs.upstream and not has_upstream then
        error('the side "upstream" needs VSHARD_UPSTREAM to name a checkout of it', 0)
    elseif runs.previous and not fio.path.exists(paths.previous .. '/build/5.1') then
        error('the side "previous" needs `make previous`, or VSHARD_PREVIOUS', 0)
    end

    local scale, rounds = positive('scale', given.scale) or 1, positive('rounds', given.rounds)
    return {
        scenarios = #chosen > 0 and chosen or scenarios,
        sides = sides,
        runs = runs,
        scale = scale,
        rounds = rounds and math.ceil(rounds),
        seconds = positive('seconds', given.seconds),
        save = given.save,
        scaled = function(size, least)
            return math.max(math.floor(size * scale + 0.5), least or 1)
        end,
    }
end

return settings
