-- Configs written in one line, for tests that need no cluster.
--
--   'a(auto): a1 a2(no) | b(yes): b1(master) b2'
--
-- is two replicasets. `auto` and `master` set `master`; `yes` and `no` set `rebalancer`.

local sketch = {}

local MARKS = {
    auto = { 'master', 'auto' },
    master = { 'master', true },
    yes = { 'rebalancer', true },
    no = { 'rebalancer', false },
}

-- The UUID that stands for a name such as 'a' or 'b2'. They sort as the names do.
function sketch.id(name)
    return ('%08x-0000-4000-a000-%012x'):format(name:byte() - 96, tonumber(name:sub(2)) or 0)
end

local function marked(word, section)
    for mark in (word:match('%((.*)%)') or ''):gmatch('%a+') do
        section[MARKS[mark][1]] = MARKS[mark][2]
    end
    return word:match('^%w+'), section
end

-- The config, with `options` at its root, and its sections by name. Nothing listens at its URIs.
function sketch.config(text, options)
    local config, sections = table.copy(options or {}), {}
    config.sharding = {}
    for part in text:gmatch('[^|]+') do
        local head, members = part:match('^%s*(%S+):(.*)')
        local name, replicaset = marked(head, { replicas = {} })
        config.sharding[sketch.id(name)], sections[name] = replicaset, replicaset
        for word in members:gmatch('%S+') do
            local member, instance = marked(word, {})
            instance.uri = ('storage:secret@unix/:/nonexistent/%s.sock'):format(member)
            replicaset.replicas[sketch.id(member)], sections[member] = instance, instance
        end
    end
    return config, sections
end

return sketch
