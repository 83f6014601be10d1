-- Runs in Tarantool, and takes a cluster config through the steps by which an instance reads it,
-- short of applying anything. Writes its findings as MessagePack, for tarantool.rs.
--
-- The modules `internal.config.*` are private. The four that it uses are in the source of each
-- series from 3.0 to 3.8. Without one it gives no verdict, and the command says so.

-- Tarantool reads the whole cluster anew for each instance, so a large one is judged in part.
local PATIENCE = 20

local findings = { version = _TARANTOOL:match('^[%d.]+'), refusals = {}, roles = {} }

local function finish()
    io.stdout:write(require('msgpack').encode(findings))
    io.stdout:flush()
    os.exit(0)
end

if tonumber(findings.version:match('^%d+')) < 3 then
    finish()
end

-- The schema asks for vshard's version, and the rock need not be within this process's reach.
package.loaded['vshard'] = { consts = { VERSION = '0.1.42' } }
package.loaded['vshard-ee'] = package.loaded['vshard']
-- It is the file that is judged, not the data that this machine happens to hold.
require('internal.config.utils.snapshot').get_path = function() end

local clock = require('clock')
local cluster_config = require('internal.config.cluster_config')
local configdata = require('internal.config.configdata')
local source = require('internal.config.source.file').new()
assert(require('fio').chdir(os.getenv('VSHARD_DIRECTORY')))

local function refuse(instance, raised)
    local text = tostring(raised):gsub('^builtin/[^ ]+:%d+: ', '')
    local path, rest = text:match('^%[[%w_]+%] ([^ ]+): (.*)')
    table.insert(findings.refusals, {
        instance = instance,
        path = path,
        text = rest or text:gsub('^%[[%w_]+%] ', ''),
    })
end

local is_read, tree = pcall(function()
    source:sync({ _config_file = os.getenv('VSHARD_FILE') }, {})
    cluster_config:validate(source:get())
    return cluster_config:apply_conditional(source:get())
end)
if not is_read then
    refuse(nil, tree)
    finish()
end
findings.tree = tree

local function keys(map)
    local sorted = {}
    for key in pairs(type(map) == 'table' and map or {}) do
        table.insert(sorted, key)
    end
    table.sort(sorted)
    return sorted
end

-- Most faults are a replicaset's, so one instance of each comes first.
local names, later = {}, {}
for _, group in ipairs(keys(tree.groups)) do
    local replicasets = tree.groups[group].replicasets
    for _, replicaset in ipairs(keys(replicasets)) do
        for i, name in ipairs(keys(replicasets[replicaset].instances)) do
            table.insert(i == 1 and names or later, name)
        end
    end
end
for _, name in ipairs(later) do
    table.insert(names, name)
end

local function judge(name)
    local own = cluster_config:instantiate(tree, name)
    -- With no snapshot, an isolated instance would be refused.
    own.isolated = nil
    local data = configdata.new(own, tree, name)
    findings.roles[name] = data:get({ 'roles_cfg', 'roles.vshard' }) or box.NULL
    if not findings.options and data:get('sharding.roles') ~= nil then
        findings.options = data:sharding()
        findings.options.sharding = nil
    end
end

local deadline = clock.monotonic() + PATIENCE
for i, name in ipairs(names) do
    if clock.monotonic() > deadline then
        local text = 'the last %d of %d instances, as %d s had passed'
        findings.omission = text:format(#names - i + 1, #names, PATIENCE)
        break
    end
    local ok, err = pcall(judge, name)
    local variable = not ok and tostring(err):match('Unable to read (config%.context%.[^ ]+)')
    if variable then
        findings.omission = ('the instances that need %s, which cannot be read here'):format(
            variable
        )
    elseif not ok then
        refuse(name, err)
    end
end
finish()
