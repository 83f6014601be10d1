-- `vshard.rebalancer.select` on every small cluster, against the rules as the manual states them.

local t = require('harness.test')
local vshard = require('vshard')

local ABSENT = 'absent'
local FLAGS = { ABSENT, true, false }

-- Every replicaset of `size` instances. `master` is a position; 0 is none, or not known yet.
local function shapes(size)
    local flag_lists = { {} }
    for _ = 1, size do
        local longer = {}
        for _, list in ipairs(flag_lists) do
            for _, flag in ipairs(FLAGS) do
                table.insert(longer, { flag, unpack(list) })
            end
        end
        flag_lists = longer
    end
    local all = {}
    for _, flags in ipairs(flag_lists) do
        for _, flag in ipairs(FLAGS) do
            for master = 0, size do
                table.insert(all, { flags = flags, flag = flag, master = master, is_auto = true })
                table.insert(all, { flags = flags, flag = flag, master = master, is_auto = false })
            end
        end
    end
    return all
end

-- The first replicaset has the last instances, so that the two orders cannot be confused.
local function ids(r, i)
    return 'r' .. r, i and i > 0 and ('i%d-%d'):format(9 - r, i) or nil
end

local function is_excluded(shape, i)
    return shape.flag == false or shape.flags[i] == false
end

-- The replicaset's master as a place: `{}` if it is not eligible, or no master of it can be.
local function master_of(cluster, r)
    local shape = cluster[r]
    if shape.master > 0 then
        return is_excluded(shape, shape.master) and {} or { ids(r, shape.master) }
    end
    for i in ipairs(shape.flags) do
        if shape.is_auto and not is_excluded(shape, i) then
            return { (ids(r)) }
        end
    end
    return {}
end

-- `{replicaset, instance}`, or 'refused'.
local function by_the_rules(cluster, mode)
    local chosen = {}
    for r, shape in ipairs(cluster) do
        if shape.flag == true then
            table.insert(chosen, master_of(cluster, r))
        end
        for i, flag in ipairs(shape.flags) do
            if flag == true and shape.flag == false then
                return 'refused'
            elseif flag == true then
                table.insert(chosen, { ids(r, i) })
            end
        end
    end
    if #chosen > 1 then
        return 'refused'
    elseif mode == 'off' then
        return {}
    elseif #chosen == 1 or mode == 'manual' then
        return chosen[1] or {}
    end
    local fixed, auto
    for r, shape in ipairs(cluster) do
        local place = master_of(cluster, r)
        if place[1] and shape.is_auto then
            auto = auto or place
        elseif place[1] and (not fixed or place[2] < fixed[2]) then
            fixed = place
        end
    end
    return fixed or auto or {}
end

local function given(flag)
    if flag ~= ABSENT then
        return flag
    end
end

local function by_the_module(cluster, mode)
    local config = { identification_mode = 'name_as_key', rebalancer_mode = mode, sharding = {} }
    local masters = {}
    for r, shape in ipairs(cluster) do
        local id, master = ids(r, shape.master)
        local replicas = {}
        for i, flag in ipairs(shape.flags) do
            replicas[select(2, ids(r, i))] = { uri = r * 10 + i, rebalancer = given(flag) }
        end
        config.sharding[id] = { replicas = replicas, rebalancer = given(shape.flag) }
        if shape.is_auto then
            config.sharding[id].master, masters[id] = 'auto', master
        elseif master then
            replicas[master].master = true
        end
    end
    local ok, choice = pcall(vshard.rebalancer.select, config, masters)
    if not ok then
        t.contains(choice, 'rebalancer')
        return 'refused'
    end
    return { choice.replicaset, choice.instance }
end

-- Returns how many clusters there were.
local function check_all(sizes, modes, cluster)
    local r = #cluster + 1
    if r > #sizes then
        for _, mode in ipairs(modes) do
            t.eq(by_the_module(cluster, mode), by_the_rules(cluster, mode), { mode, cluster })
        end
        return 1
    end
    local count = 0
    for _, shape in ipairs(shapes(sizes[r])) do
        cluster[r] = shape
        count = count + check_all(sizes, modes, cluster)
        cluster[r] = nil
    end
    return count
end

t.test('every cluster of two replicasets of two follows the rules, in every mode', function()
    t.eq(check_all({ 2, 2 }, { 'auto', 'manual', 'off' }, {}), 162 ^ 2)
end)

t.test('every cluster of three replicasets of one follows the rules', function()
    t.eq(check_all({ 1, 1, 1 }, { 'auto' }, {}), 36 ^ 3)
end)

t.test('every replicaset of three follows the rules, in every mode', function()
    t.eq(check_all({ 3 }, { 'auto', 'manual', 'off' }, {}), 648)
end)
