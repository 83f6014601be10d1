-- The shape of the Lua source: what it requires exists, imports run one way, and Tarantool's
-- private API has one place.

local fio = require('fio')
local paths = require('harness.paths')
local t = require('harness.test')

local ROOT = paths.release('ours') .. '/lua/'

local function list_files(dir, files)
    for _, name in ipairs(fio.listdir(ROOT .. dir)) do
        if fio.path.is_dir(ROOT .. dir .. name) then
            list_files(dir .. name .. '/', files)
        elseif name:endswith('.lua') then
            table.insert(files, dir .. name)
        end
    end
    return files
end

local function file_of(module)
    local stem = module:gsub('%.', '/')
    for _, file in ipairs({ stem .. '.lua', stem .. '/init.lua' }) do
        if fio.path.exists(ROOT .. file) then
            return file
        end
    end
end

-- Every module of ours that a line with `require` or `package.loaded` names, in a function too.
local function imports()
    local found = {}
    for _, file in ipairs(list_files('', {})) do
        for line in io.lines(ROOT .. file) do
            local rest = line:match('require[(,](.*)') or line:match('= package%.loaded(.*)') or ''
            for module in rest:gsub('%)[.(].*', ''):gmatch("'(vshard[%w_.]*)'") do
                if module ~= 'vshard.native' then
                    table.insert(found, { from = file, to = file_of(module), module = module })
                end
            end
        end
    end
    t.ok(#found > 100)
    return found
end

-- The two neighbours, files or folders, that hold these files in the folder where their paths part.
local function neighbours(from, to)
    local left, right, depth = from:split('/'), to:split('/'), 1
    while left[depth] and left[depth] == right[depth] do
        depth = depth + 1
    end
    return table.concat(left, '/', 1, depth), table.concat(right, '/', 1, depth)
end

local function find_circle(arrows, node, trail, is_clear)
    for i, earlier in ipairs(trail) do
        if earlier == node then
            return table.concat(trail, ' -> ', i) .. ' -> ' .. node
        end
    end
    table.insert(trail, node)
    for target in pairs(not is_clear[node] and arrows[node] or {}) do
        local circle = find_circle(arrows, target, trail, is_clear)
        if circle then
            return circle
        end
    end
    is_clear[table.remove(trail)] = true
end

t.test('every module that the source requires exists', function()
    for _, import in ipairs(imports()) do
        t.ok(import.to, import.from .. ' requires ' .. import.module)
    end
end)

t.test('no files or folders import each other in a circle', function()
    local arrows, is_clear = {}, {}
    for _, import in ipairs(imports()) do
        if import.to and import.to ~= import.from then
            local from, to = neighbours(import.from, import.to)
            arrows[from] = arrows[from] or {}
            arrows[from][to] = true
        end
    end
    for node in pairs(arrows) do
        t.eq(find_circle(arrows, node, {}, is_clear), nil)
    end
end)

t.test("only one file uses Tarantool's private API", function()
    local signs = { 'box%.internal', "'internal%.", 'msgpackffi', 'config[.:]_', 'conn[.:]_' }
    local users = {}
    for _, file in ipairs(list_files('', {})) do
        for line in io.lines(ROOT .. file) do
            for _, sign in ipairs(signs) do
                users[file] = users[file] or line:gsub('%-%-.*', ''):find(sign) and true
            end
        end
    end
    t.eq(users, { ['vshard/host/private.lua'] = true })
end)
