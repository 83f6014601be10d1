-- Plants the bugs of list.lua in a copy of the source, and has the simulator catch each in turn.
-- All are compiled at once, each behind a switch that exists only in the copy.

local fio = require('fio')

local COPY = 'build/mutants'
local SOURCES = 'Cargo.toml Cargo.lock src tests/common tests/simulator'
local SEEDS = tonumber(os.getenv('SEEDS')) or 200000
local STAGED_SEEDS = 1000
local SWITCH = [[
pub(crate) fn mutant(number: usize) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("MUTANT").ok()?.parse().ok());
    *CHOSEN == Some(number)
}
]]

---@class vshard.Mutant
---@field name string
---@field [integer] [string, string, string] A file under src/, a place in it, and an expression.

---@class vshard.MutantSite
---@field first integer
---@field last integer
---@field branches string

---@type vshard.Mutant[]
local mutants = dofile('tests/simulator/mutants/list.lua')

---@param format string
local function fail(format, ...)
    io.stderr:write(format:format(...), '\n')
    os.exit(1)
end

---@param path string
---@return string?
local function read(path)
    local file = io.open(path)
    local text = file and file:read('*a')
    return file and file:close() and text
end

---@param command string
---@return string
local function output_of(command)
    local pipe = assert(io.popen(command))
    local text = pipe:read('*a')
    pipe:close()
    return text
end

---Finds the part of `place` that is between `<<` and `>>`, however its lines are broken.
---@param source string
---@param place string
---@return integer? first, integer|string last_or_flaw
local function locate(source, place)
    local before, inside, after = place:match('^(.-)<<(.*)>>(.-)$')
    ---@param text string
    ---@return string
    local function loosely(text)
        local pattern = text:gsub('%s', ''):gsub('.', function(character)
            return (character:gsub('%p', '%%%0')) .. '%s*'
        end)
        return pattern
    end
    local pattern = ('%s()%s()%s'):format(loosely(before), loosely(inside), loosely(after))
    local start, _, first, beyond = source:find(pattern)
    if not start then
        return nil, 'is not there'
    elseif source:find(pattern, start + 1) then
        return nil, 'is there twice'
    end
    return first, beyond - 1
end

---@return table<string, table<string, vshard.MutantSite>> sites By file, and by position.
local function find_sites()
    local files, flaws = {}, {}
    for number, mutant in ipairs(mutants) do
        for _, edit in ipairs(mutant) do
            local path = 'src/' .. edit[1]
            local first, last = locate(read(path) or '', edit[2])
            if first then
                local sites, key = files[path] or {}, first .. '-' .. last
                local site = sites[key] or { first = first, last = last, branches = '' }
                local branch = ('if crate::mutant(%d) { %s } else '):format(number, edit[3])
                files[path], sites[key], site.branches = sites, site, site.branches .. branch
            else
                table.insert(flaws, ('%s: in %s, %s %s'):format(mutant.name, path, edit[2], last))
            end
        end
    end
    if flaws[1] then
        fail('These no longer apply:\n%s', table.concat(flaws, '\n'))
    end
    return files
end

---@param path string
---@param source string
---@param sites table<string, vshard.MutantSite>
---@return string
local function mutate(path, source, sites)
    local ordered, parts, done = {}, {}, 0
    for _, site in pairs(sites) do
        table.insert(ordered, site)
    end
    table.sort(ordered, function(a, b)
        return a.first < b.first
    end)
    for _, site in ipairs(ordered) do
        local original = source:sub(site.first, site.last)
        if site.first <= done then
            fail('In %s, %s overlaps another place', path, original)
        end
        table.insert(parts, source:sub(done + 1, site.first - 1))
        table.insert(parts, ('(%s{ %s })'):format(site.branches, original))
        done = site.last
    end
    return table.concat(parts) .. source:sub(done + 1)
end

---Writes only the files that differ, so that cargo builds no more than it must.
local function make_copy()
    local files = find_sites()
    fio.mktree(COPY)
    for path in output_of(('cd %s && find . -name "*.rs"'):format(COPY)):gmatch('[^\n]+') do
        if not fio.path.exists(path) then
            fio.unlink(COPY .. '/' .. path)
        end
    end
    for path in output_of(('find %s -type f'):format(SOURCES)):gmatch('[^\n]+') do
        local text, target =
            mutate(path, assert(read(path)), files[path] or {}), COPY .. '/' .. path
        if path == 'src/lib.rs' then
            text = '#![allow(warnings)]\n' .. text .. SWITCH
        elseif path == 'Cargo.toml' then
            -- A cdylib has a fixed name, and would replace the real one in cargo's directory.
            text = text:gsub('"cdylib", ', '')
        end
        if read(target) ~= text then
            fio.mktree(fio.dirname(target))
            local file = assert(io.open(target, 'w'))
            assert(file:write(text) and file:close())
        end
    end
end

---@return string simulator
local function build()
    local command = 'cargo test --locked --release --test simulator --no-run --manifest-path %s '
        .. '--message-format json-render-diagnostics'
    local messages = output_of(command:format(COPY .. '/Cargo.toml'))
    return messages:match('"executable":"([^"]*)"') or fail('The mutated source does not build')
end

---@param simulator string
---@param kind 'coincidence'|'restore'|'seed'
---@param number integer 0 for no mutant.
---@param first integer
---@param count integer
---@return integer? seed, string? invariant
local function find_failure(simulator, kind, number, first, count)
    local command = "SEED= MUTANT=%d FIRST_SEED=%d SEEDS=%d MOST_FAILURES=1 '%s' --nocapture "
        .. 'every_%s 2>&1'
    local text = output_of(command:format(number, first, count, simulator, kind))
    local seed, invariant = text:match('SEED=(%d+) breaks (%w+)')
    if not seed and not text:find('\nseeds %d') then
        fail('The simulator did not run to its end:\n%s', text)
    end
    return tonumber(seed), invariant
end

---@param simulator string
---@param number integer
---@param kind 'coincidence'|'restore'|'seed'
---@param count integer
---@return string? outcome
local function catch(simulator, number, kind, count)
    local seed, invariant = find_failure(simulator, kind, number, 0, count)
    if seed and find_failure(simulator, kind, 0, seed, 1) then
        fail('With no mutant, %s %d fails too. Mend that first', kind, seed)
    end
    return seed and ('breaks %s at %s %d'):format(invariant, kind, seed)
end

make_copy()
local simulator, tried, survivors = build(), 0, {}
for number, mutant in ipairs(mutants) do
    if mutant.name:find(os.getenv('ONLY') or '', 1, true) then
        local outcome = catch(simulator, number, 'coincidence', STAGED_SEEDS)
            or catch(simulator, number, 'restore', STAGED_SEEDS)
            or catch(simulator, number, 'seed', SEEDS)
        print(('%2d. %s: %s'):format(number, mutant.name, outcome or 'SURVIVES'))
        io.stdout:flush()
        tried, survivors[#survivors + 1] = tried + 1, not outcome and mutant.name or nil
    end
end
print(
    ('%d of %d are caught within %d seeds, by %s'):format(
        tried - #survivors,
        tried,
        SEEDS,
        simulator
    )
)
os.exit((tried > 0 and #survivors == 0) and 0 or 1)
