-- The alerts as gauges, and the rules and the dashboard in monitoring/, against a real cluster.

local Cluster = require('harness.cluster')
local command = require('operators.command')
local json = require('json')
local paths = require('harness.paths')
local process = require('harness.process')
local shared = require('harness.shared')
local t = require('harness.test')
local yaml = require('yaml')

local RULES = paths.root .. '/monitoring/rules.yaml'

local running = shared(function()
    return Cluster.start({ replicasets = { 2, 1 } })
end)

local function read(path)
    local file = assert(io.open(path))
    local text = file:read('*a')
    file:close()
    return text
end

local function promtool(...)
    local output, code = process.run({ 'promtool', ... })
    t.eq(code, 0, output)
end

-- What Prometheus would scrape from a router and a storage, once the router has had a survey.
local function scrape(cluster)
    local text = t.wait('a survey', function()
        local answer = cluster.router:call('vshard.metrics.prometheus')
        return answer:find('source="cluster"') and answer
    end)
    return text .. cluster.a1:call('vshard.metrics.prometheus')
end

local function standing(text)
    local found = {}
    for labels in text:gmatch('\nvshard_alert(%b{}) [1-9]') do
        table.insert(found, labels:match('source="(%a+)"') .. ' ' .. labels:match('name="(.-)"'))
    end
    table.sort(found)
    return found
end

local function await_standing(cluster, expected)
    t.wait(t.show(expected), function()
        t.eq(standing(scrape(cluster)), expected)
        return true
    end)
end

local function dashboard_queries()
    local queries = {}
    for _, panel in ipairs(json.decode(read(paths.root .. '/monitoring/dashboard.json')).panels) do
        for _, target in ipairs(panel.targets) do
            table.insert(queries, (target.expr:gsub('$__rate_interval', '1m'):gsub('$job', '.*')))
        end
    end
    return queries
end

-- Has promtool evaluate expressions on series that keep their values for 20 minutes.
local function evaluate(series, cases)
    local input = {}
    for name, value in pairs(series) do
        table.insert(input, { series = name, values = value .. 'x20' })
    end
    for _, case in ipairs(cases) do
        case.eval_time = '15m'
    end
    local test = { interval = '1m', input_series = input, promql_expr_test = cases }
    local text = json.encode({ rule_files = { RULES }, tests = { test } }):gsub('\\/', '/')
    promtool('test', 'rules', command.file('cases.yaml', text))
end

local function series_of(text)
    local series = {}
    for name, value in text:gmatch('\n(vshard_[%w_]+%b{}) (%S+)') do
        series[name] = ('%f'):format(tonumber(value))
    end
    return series
end

t.test('the rules are valid, and fire when they should', function()
    promtool('check', 'rules', RULES)
    promtool('test', 'rules', paths.suites .. '/operators/rules_cases.yaml')
end)

t.test('every series that the rules and the dashboard select exists on a real cluster', function()
    local cluster, queries, cases = running(), dashboard_queries(), {}
    await_standing(cluster, {})
    for _, rule in ipairs(yaml.decode(read(RULES)).groups[1].rules) do
        table.insert(queries, rule.expr)
    end
    for _, query in ipairs(queries) do
        -- It parses, and finds nothing absurd.
        table.insert(cases, { expr = ('(%s) == -1'):format(query) })
        for name, rest in query:gmatch('(vshard_[%w_]+)()') do
            local selector = name .. (query:match('^%b{}', rest) or '')
            table.insert(cases, { expr = ('absent(%s)'):format(selector) })
        end
    end
    t.ok(#cases >= 2 * #queries and #queries > 10, cases)
    table.insert(cases, { expr = 'ALERTS' })
    evaluate(series_of(scrape(cluster)), cases)
end)

t.test('every alert in the runbook is a gauge, and a rule fires for each', function()
    local cluster = running()
    local text = scrape(cluster) .. command.run({ 'doctor', cluster.config, '--prometheus' })
    local documented, exported, raised, count = {}, {}, {}, 0
    for cell in read(paths.root .. '/docs/runbook.md'):match('\n## Alerts.*'):gmatch('\n|(.-)|') do
        for name in cell:gmatch('`([%u_]+)`') do
            documented[name] = true
        end
    end
    for series in text:gmatch('\n(vshard_alert%b{})') do
        exported[series:match('name="(.-)"')], raised[series], count = true, '1', count + 1
    end
    t.eq(exported, documented)
    local firing = 'count(ALERTS{alertstate="firing"})'
    evaluate(raised, { { expr = firing, exp_samples = { { labels = '{}', value = count } } } })
end)

t.test('drift and a second rebalancer raise their gauges, which fall again', function()
    local cluster = running()
    cluster.b.config.rebalancer = true
    cluster:apply({ cluster.b1 })
    await_standing(cluster, { 'cluster CONFIG_DRIFT', 'cluster MULTIPLE_REBALANCERS' })
    cluster.b.config.rebalancer = nil
    cluster:apply()
    await_standing(cluster, {})
end)

t.test("a process's own alerts are gauges too, and say what to do next", function()
    local cluster = running()
    cluster.a2:kill()
    t.defer(function()
        cluster:start_storage(cluster.a2)
    end)
    t.wait('the gauges', function()
        local found = table.concat(standing(scrape(cluster)), ',') .. ','
        for _, name in ipairs({ 'cluster UNREACHABLE_INSTANCE', 'storage UNREACHABLE_REPLICA' }) do
            t.contains(found, name .. ',')
        end
        return true
    end)
    local alerts = t.show(cluster.a1:call('vshard.storage.info').alerts)
    t.contains(alerts, 'is not replicating. Start it, or read box.info.replication there.')
    t.contains(alerts, ('No replica of %s follows this master. Start the'):format(cluster.a.id))
end)

t.test('the number of series does not grow with the buckets', function()
    local function count(cluster)
        for bucket = 1, cluster.config.bucket_count, 7 do
            t.ok(
                cluster.router:call(
                    'vshard.router.callrw',
                    bucket,
                    'app.put',
                    { bucket, bucket },
                    { timeout = 30 }
                )
            )
        end
        t.ok(cluster.router:call('vshard.router.top_buckets', { timeout = 2 }))
        return select(2, scrape(cluster):gsub('\nvshard_', ''))
    end
    local many = Cluster.start({ replicasets = { 1, 1 }, config = { bucket_count = 1000 } })
    t.eq(count(many), count(running()))
end)
