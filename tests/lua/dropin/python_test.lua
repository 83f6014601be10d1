-- Tarantool's Python connector as a client of our router.

local Cluster = require('harness.cluster')
local fio = require('fio')
local paths = require('harness.paths')
local process = require('harness.process')
local t = require('harness.test')

t.test('the Python connector writes, reads and maps through the router', function()
    local python = paths.root .. '/.tools/venv/bin/python'
    if not fio.path.exists(python) then
        t.skip('.tools/venv is missing; `make test` creates it')
    end
    local cluster = Cluster.start({ replicasets = { 1, 1 } })
    local address = Cluster.free_address()
    cluster.router:exec(function(listen, password)
        box.cfg({ listen = listen })
        box.schema.user.create('client', { password = password })
        box.schema.user.grant('client', 'execute', 'universe')
    end, address, Cluster.PASSWORD)
    local host, port = unpack(address:split(':'))
    local script = paths.suites .. '/dropin/python_client.py'
    local output, code = process.run({ python, script, host, port, Cluster.PASSWORD })
    t.eq({ output, code }, { '8 values came back\n', 0 })
end)
