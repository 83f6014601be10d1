-- `make chaos`: FAULTS faults (1,000), in rounds on fresh clusters, with seeds from SEED on.
-- A round's seed picks its variant, unless VARIANT names one.

local fio = require('fio')

local tests = fio.dirname(fio.dirname(fio.abspath(arg[0])))
package.path = ('%s/?.lua;%s/lua/?.lua;%s'):format(tests, tests, package.path)

local round = require('chaos.round')
local t = require('harness.test')
local tally = require('harness.tally')
local variants = require('chaos.variants')

io.stdout:setvbuf('line')

local ROUND_FAULTS = 50
local MOST_SHOWN = 20

local first_seed, fault_count = tally.setting('SEED', os.time()), tally.setting('FAULTS', 1000)
local rounds, passed, totals, kinds = math.ceil(fault_count / ROUND_FAULTS), 0, {}, {}

local wanted = os.getenv('VARIANT') or ''
local chosen = variants.all[wanted]
if wanted ~= '' and (not chosen or chosen.lack) then
    io.stderr:write(chosen and chosen.lack or 'there is no variant ' .. wanted, '\n')
    os.exit(2)
end
for _, variant in pairs(chosen and {} or variants.all) do
    if variant.lack then
        print('skipped: ' .. variant.lack)
    end
end

for i = 0, rounds - 1 do
    local seed, count = first_seed + i, math.min(ROUND_FAULTS, fault_count - i * ROUND_FAULTS)
    local variant = chosen or variants.of_seed(seed)
    t.test(('SEED=%d FAULTS=%d VARIANT=%s'):format(seed, count, variant.name), function()
        local story = {}
        t.defer(function(failed)
            print(failed and table.concat(story, '\n') or story[#story])
        end)
        local violations, counts, dealt = round(seed, variant, count, function(line)
            table.insert(story, os.date('        %H:%M:%S ') .. line)
        end)
        t.eq({ unpack(violations, 1, math.min(#violations, MOST_SHOWN)) }, {})
        table.insert(story, '        ' .. tally.list(counts))
        tally.add(totals, counts)
        tally.add(kinds, dealt)
        passed = passed + 1
    end)
end

t.run()
print(('Tarantool %s: %d of %d rounds passed'):format(_TARANTOOL, passed, rounds))
print(tally.list(totals))
print(tally.list(kinds))
os.exit(passed == rounds and 0 or 1)
