-- Rows of chosen sizes, and the runbook's steps, for the tests of sizes.

local command = require('operators.command')
local paths = require('harness.paths')
local t = require('harness.test')

local fixtures = {}

local ROW = 1000

-- Gives each bucket of a master about `bytes[id]` bytes, in rows of `row` bytes.
function fixtures.fill(node, bytes, row)
    local pairs_of = {}
    for id, size in pairs(bytes) do
        table.insert(pairs_of, { id, math.ceil(size / (row or ROW)) })
    end
    node:exec(function(all, value)
        for _, pair in ipairs(all) do
            for first = 1, pair[2], 200 do
                box.begin()
                for i = first, math.min(first + 199, pair[2]) do
                    box.space.kv:replace({ pair[1] * 1e6 + i, pair[1], value })
                end
                box.commit()
                require('fiber').yield()
            end
        end
    end, pairs_of, ('x'):rep(row or ROW))
end

function fixtures.buckets_of(node)
    local ids = node:call('vshard.storage.buckets_discovery')
    table.sort(ids)
    return ids
end

-- The rows and the bytes that a node has of one bucket, or of all, counted without vshard.
function fixtures.held(node, bucket)
    return node:exec(function(id)
        local rows, bytes = 0, 0
        for _, tuple in box.space.kv.index.bucket_id:pairs(id) do
            rows, bytes = rows + 1, bytes + tuple:bsize()
        end
        return { rows = rows, bytes = bytes }
    end, bucket)
end

-- A counter of transfers, such as 'sent_bytes', summed over the running storages.
function fixtures.total(cluster, name)
    local sum = 0
    for _, node in ipairs(cluster.storages) do
        local text = node:call('vshard.metrics.prometheus')
        sum = sum + tonumber(text:match('\nvshard_storage_' .. name .. '_total%b{} (%S+)'))
    end
    return sum
end

-- Follows a section of the runbook. Each step must stand in it as code, after the one before.
function fixtures.runbook(cluster, heading)
    local file = assert(io.open(paths.root .. '/docs/runbook.md'))
    local section = file:read('*a'):match('\n## ' .. heading .. '\n(.-)\n## '):gsub('\n%s*', ' ')
    file:close()
    local steps, position = {}, 1
    local function find(code)
        position = t.ok(section:find('`' .. code .. '`', position, true), code)
    end
    function steps.shell(line)
        find(line)
        local args = line:split(' ')
        t.eq(table.remove(args, 1), 'vshard')
        for i, word in ipairs(args) do
            args[i] = word == 'cluster.yaml' and cluster.config or word
        end
        return command.run(args)
    end
    -- `names` are the values of the words that the operator fills in.
    function steps.lua(node, code, names)
        find(code)
        return node:exec(function(text, values)
            local chunk = assert(loadstring('return ' .. text))
            return setfenv(chunk, setmetatable(values, { __index = _G }))()
        end, code, names or {})
    end
    function steps.set(option)
        find(option)
        setfenv(assert(loadstring(option)), cluster.config)()
    end
    return steps
end

return fixtures
