-- Every option with values of every sort: what upstream's config check accepts, ours accepts.
-- The configs are only checked, so nothing connects to their URIs.

local Cluster = require('harness.cluster')
local t = require('harness.test')

-- Runs on a node, and returns a label for each config, with the refusal if there was one.
local function verdicts()
    local sketch = require('harness.sketch')
    local check = vshard.rebalancer and vshard.rebalancer.select or require('vshard.cfg').check
    local options = {
        root = [[bucket_count shard_index weights zone rebalancer_mode sync_timeout discovery_mode
            rebalancer_disbalance_threshold rebalancer_max_sending rebalancer_max_receiving
            rebalancer_bucket_send_timeout connection_outdate_delay connection_fetch_schema
            failover_ping_timeout failover_interval failover_sequential_fail_count box_cfg_mode
            failover_replica_lag_limit sched_ref_quota sched_move_quota schema_management_mode
            identification_mode collect_bucket_garbage_interval collect_lua_garbage unknown]],
        a = 'weight lock master rebalancer uuid unknown',
        a1 = 'uri listen name uuid zone master rebalancer unknown',
    }
    -- stylua: ignore
    local values = {
        true, false, box.NULL, 0, 1, -1, 0.5, 15, 3301, 1e-9, 1e7, 1e300, math.huge,
        '', 'text', 'größe', '\255', 'auto', 'manual', 'off', 'once', 'manual_access',
        'name_as_key', sketch.id('z'), {}, { { 0, 1.5 } }, { x = { y = math.huge }, [2.5] = {} },
        '3301', 'localhost:3301', 'user@localhost:3301', 'user:@localhost:3301', '[::1]:3301',
        'user:pass@[::1]:3301', 'user:pass@3301', 'unix/:./a.sock', 'user:pass@unix/:/a.sock',
        '/a.sock', './a.sock', 'tcp://localhost:3301', 'tcp://user:pass@localhost:3301',
        'localhost:3301?transport=plain', 'localhost:3301/', 'user:p%40ss@localhost:3301',
        { 'localhost:3301' }, { uri = 3301 }, { uri = 'localhost:3301', params = {} },
        { uri = 'localhost:3301', login = 'user', password = 'pass' },
    }
    local found = {}
    for _, level in ipairs({ 'root', 'a', 'a1' }) do
        for name in options[level]:gmatch('%S+') do
            for _, value in ipairs(values) do
                local config, sections = sketch.config('a: a1 | b: b1')
                local section = sections[level] or config
                section[name] = value
                local label = ('%s.%s = %s'):format(
                    level,
                    name,
                    require('harness.test').show(value)
                )
                local is_accepted, refusal = pcall(check, config)
                table.insert(
                    found,
                    { label = label, refusal = not is_accepted and tostring(refusal) }
                )
            end
        end
    end
    return found
end

-- Patterns for the configs that we refuse on purpose. docs/migration.md tells users of each.
local REFUSED = {
    '\255',
    '^root.bucket_count = 1e%+300',
    '^root.bucket_count = inf',
    '^a1.uri = 10000000$',
    '^a1.uri = 1e%+300',
    '^a1.uri = "localhost:3301\\?/"',
}

local function is_meant(label)
    for _, pattern in ipairs(REFUSED) do
        if label:find(pattern) then
            return true
        end
    end
end

t.test('a config that upstream accepts is accepted, but for the known exceptions', function()
    local cluster = Cluster.new()
    local upstream = cluster:add_node('upstream', 'upstream'):spawn():exec(verdicts)
    local ours = cluster:add_node('ours'):spawn():exec(verdicts)
    local accepted, refusals = 0, {}
    for i, case in ipairs(ours) do
        accepted = accepted + (upstream[i].refusal and 0 or 1)
        if case.refusal and not upstream[i].refusal and not is_meant(case.label) then
            table.insert(refusals, case.label .. ': ' .. case.refusal:gsub('%s+', ' '))
        end
    end
    t.ok(accepted > 300, accepted)
    assert(#refusals == 0, '\n' .. table.concat(refusals, '\n'))
end)
