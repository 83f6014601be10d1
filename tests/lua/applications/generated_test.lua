-- A short run of `make applications`, and proof that its verdict can be "guilty".

local paths = require('harness.paths')

package.path = paths.root .. '/tests/?.lua;' .. package.path

local round = require('applications.round')
local shared = require('harness.shared')
local t = require('harness.test')

local function run(engine, is_sync)
    local options = { engine = engine, is_sync = is_sync, operations = 16000, moves = 8 }
    options.seed = is_sync and 3 or 1
    return round.run(options)
end

local on_memtx = shared(function()
    return run('memtx')
end)

t.test('generated applications on memtx lose no write while their buckets move', function()
    round.judge(select(2, on_memtx()))
end)

for _, case in ipairs({ { 'vinyl' }, { 'mvcc', true } }) do
    local name = 'generated applications on %s%s lose no write while their buckets move'
    t.test(name:format(case[1], case[2] and ' with a late quorum' or ''), function()
        round.judge(select(2, run(unpack(case))))
    end)
end

t.test('the comparison notices a row that is lost, changed, added or doubled', function()
    local cluster = on_memtx()
    local function differences()
        local texts = {}
        for i, difference in ipairs(cluster.driver:call('driver.recheck')) do
            texts[i] = difference.text
        end
        return texts
    end
    t.eq(differences(), {})
    local row = cluster.a1:exec(function()
        return box.space.items.index.pk:max():totable()
    end)
    local label, added = ('items %d is '):format(row[1]), { 7, row[2], 'key7', 7, 0, '' }
    for _, harm in ipairs({
        { 'a1', 'delete', { row[1] }, 'insert', { row }, label .. '[no row] in the cluster' },
        { 'a1', 'update', { row[1], { { '=', 6, 'harmed' } } }, 'replace', { row }, 'harmed] in' },
        { 'a1', 'insert', { added }, 'delete', { 7 }, '[no row] in the model' },
        { 'b1', 'insert', { row }, 'delete', { row[1] }, label .. 'on two replicasets' },
    }) do
        local function apply(method, args)
            box.space.items[method](box.space.items, unpack(args))
        end
        cluster[harm[1]]:exec(apply, harm[2], harm[3])
        t.contains(table.concat(differences(), '\n'), harm[6])
        cluster[harm[1]]:exec(apply, harm[4], harm[5])
        t.eq(differences(), {})
    end
end)

t.test('a report excuses only a write that may be late, and only if it has the row', function()
    local cluster = on_memtx()
    local verdicts = cluster.driver:exec(function()
        local model, schema = require('applications.model'), require('applications.schema')
        local application = { number = 999999, bucket = 1, is_job = true }
        local id = application.number * schema.RANGE + 1
        local label = schema.label('items', id)
        local function write(value, may_be_late)
            local step = { kind = 'replace', space = 'items', bucket = 1, id = id, code = id }
            step.value = value
            model.replay(application, { step }, { failed = {}, may_be_late = may_be_late })
            return schema.rows_of(application)[label]
        end
        local function agrees(found, reported)
            return (model.compare(application, { [label] = found }, { [label] = { reported } }))
        end
        local first, second, late = write(1), write(2), write(3, true)
        local verdicts = {
            reported = agrees(second, late),
            unreported = agrees(second, nil),
            misreported = agrees(second, first),
            too_early = agrees(first, late),
        }
        model.erase(application, true)
        return verdicts
    end)
    t.eq(verdicts, { reported = true, unreported = false, misreported = false, too_early = false })
end)

t.test('a round fails if some kind of operation met no moving bucket', function()
    local result = { differences = {}, met = { insert = 3, upsert = 0 } }
    t.throws('never met a moving bucket: upsert', round.judge, result)
end)
