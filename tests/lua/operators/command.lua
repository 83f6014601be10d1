-- Runs the `vshard` command as an operator or a script would.

local Cluster = require('harness.cluster')
local fio = require('fio')
local json = require('json')
local paths = require('harness.paths')
local process = require('harness.process')
local secrets = require('harness.secrets')
local t = require('harness.test')

local command = {}

command.PATH = paths.root .. '/build/bin/vshard'

-- A file that lasts for the test.
function command.file(name, content)
    local dir = fio.tempdir()
    t.defer(function()
        fio.rmtree(dir)
    end)
    local file = assert(io.open(dir .. '/' .. name, 'wb'))
    file:write(content)
    file:close()
    return dir .. '/' .. name
end

-- The output and the exit code. A table among the arguments is a config, and becomes a file.
-- Every output of every test is searched for the password.
function command.run(args, env)
    local argv = { command.PATH }
    for i, argument in ipairs(args) do
        local is_config = type(argument) == 'table'
        argv[i + 1] = is_config and command.file('cluster.json', json.encode(argument)) or argument
    end
    local output, code = process.run(argv, { env = env or { LC_ALL = 'C' }, timeout = 120 })
    secrets.check_hidden(output, Cluster.PASSWORD)
    return output, code
end

-- The same with `--json`: the last line, decoded.
function command.json(args, env)
    local output, code = command.run({ '--json', unpack(args) }, env)
    local ok, value = pcall(json.decode, output:match('([^\n]*)\n$'))
    t.ok(ok, output)
    return value, code
end

function command.alert_names(status)
    local names = {}
    for i, alert in ipairs(status.alerts) do
        names[i] = alert.name
    end
    return names
end

-- Waits until `vshard status` prints all of `parts` and exits with 1, and returns its output.
function command.explains(config, parts)
    return t.wait('vshard status to explain it', function()
        local output, code = command.run({ 'status', config })
        for _, part in ipairs(parts) do
            t.contains(output, part)
        end
        t.eq(code, 1)
        return output
    end)
end

-- Waits until `vshard status` has no alert and the cluster is balanced, and returns its output.
function command.all_well(config)
    return t.wait('vshard status to find nothing', function()
        local output, code = command.run({ 'status', config })
        t.contains(output, 'Balanced.')
        return code == 0 and output, output
    end)
end

return command
