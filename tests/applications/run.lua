-- `make applications`: OPERATIONS operations (1,000,000) through MOVES moves (500) for each engine,
-- or for ENGINE. They are split into ROUNDS rounds (6), with seeds from SEED on. A round whose seed
-- is a multiple of three has synchronous spaces.

local fio = require('fio')

local tests = fio.dirname(fio.dirname(fio.abspath(arg[0])))
package.path = ('%s/?.lua;%s/lua/?.lua;%s'):format(tests, tests, package.path)

local round = require('applications.round')
local t = require('harness.test')
local tally = require('harness.tally')

io.stdout:setvbuf('line')

local first_seed, rounds = tally.setting('SEED', os.time()), tally.setting('ROUNDS', 6)
local operations = math.ceil(tally.setting('OPERATIONS', 1e6) / rounds)
local moves = math.ceil(tally.setting('MOVES', 500) / rounds)

local wanted, sums = os.getenv('ENGINE') or '', {}
for _, engine in ipairs(round.ENGINES) do
    if wanted == '' or wanted == engine then
        table.insert(sums, { engine = engine, ran = 0, passed = 0, totals = {}, met = {} })
    end
end
if not sums[1] then
    io.stderr:write('ENGINE must be one of ', table.concat(round.ENGINES, ', '), '\n')
    os.exit(2)
end

for _, sum in ipairs(sums) do
    for seed = first_seed, first_seed + rounds - 1 do
        local options = { seed = seed, engine = sum.engine, is_sync = seed % 3 == 0 }
        options.operations, options.moves = operations, moves
        sum.ran = sum.ran + (round.lack(sum.engine, options.is_sync) and 0 or 1)
        local name = 'SEED=%d ENGINE=%s ROUNDS=1 OPERATIONS=%d MOVES=%d'
        t.test(name:format(seed, sum.engine, operations, moves), function()
            local _, result = round.run(options)
            tally.add(sum.totals, result.totals)
            tally.add(sum.met, result.met)
            round.judge(result)
            sum.passed = sum.passed + 1
        end)
    end
end

t.run()
local ran, passed = 0, 0
for _, sum in ipairs(sums) do
    ran, passed = ran + sum.ran, passed + sum.passed
    print(
        ('%s on Tarantool %s: %d of %d rounds passed'):format(
            sum.engine,
            _TARANTOOL,
            sum.passed,
            sum.ran
        )
    )
    if next(sum.totals) then
        print('  ' .. tally.list(sum.totals))
        print('  met a moving bucket: ' .. tally.list(sum.met))
    end
end
os.exit(ran > 0 and passed == ran and 0 or 1)
