-- `Host` on Tarantool's replication.

local host = require('vshard.host')
local members = require('vshard.storage.members')
local native = require('vshard.native')
local private = require('vshard.host.private')
local state = require('vshard.storage.state')

local is_flowing = members.is_flowing

-- From 2.11 on, an instance refuses the changes that a deposed leader had not replicated.
local MAJOR, MINOR = _TARANTOOL:match('^(%d+)%.(%d+)')
local IS_FENCED = tonumber(MAJOR) > 2 or tonumber(MINOR) >= 11

local functions = {}

---@param ticket integer
function functions.flush_log(ticket)
    host.spawn('vshard.flush_log', function()
        native.complete(ticket, pcall(private.flush_log))
    end)
end

---@return integer?
function functions.term()
    return IS_FENCED and box.cfg.election_mode ~= 'off' and box.info.election.term or nil
end

---@return { term: integer, quorum: integer }?
function functions.election()
    local term = functions.term()
    if term and box.info.election.state == 'leader' then
        local voters = box.space._cluster:len()
        local votes = math.min(box.info.synchro.quorum, voters)
        -- With less than a majority, two leaders can be elected at once.
        return { term = term, quorum = votes > voters / 2 and votes or 2 ^ 31 }
    end
end

---@return integer
function functions.number()
    return box.info.id or 0
end

---@return integer
function functions.member_count()
    return box.space._cluster:len()
end

---@return table<integer, integer>
function functions.vclock()
    return box.info.vclock
end

---@param number integer
---@return boolean
function functions.is_following(number)
    local entries = box.info.replication
    if entries[number] and entries[number].upstream then
        return is_flowing(entries[number].upstream)
    end
    for _, entry in pairs(entries) do
        if is_flowing(entry.upstream) then
            return true
        end
    end
    return false
end

---The entries that may be an instance's.
---@param instance vshard.Instance
---@return table[]
local function candidates(instance)
    local entries = { members.entry(instance) }
    -- With no UUID in the config and no names in replication, it may be any unnamed member.
    if not entries[1] and not instance.options.uuid then
        for number, entry in pairs(box.info.replication) do
            if number ~= box.info.id and entry.name == nil then
                table.insert(entries, entry)
            end
        end
    end
    return entries
end

---@param id string
---@return any[] vclocks With a null for a member that receives nothing from here.
function functions.confirmations(id)
    local instance, vclocks = state.replicaset.instances[id], {}
    for i, entry in ipairs(instance and candidates(instance) or {}) do
        vclocks[i] = is_flowing(entry.downstream) and (entry.downstream.vclock or {}) or box.NULL
    end
    return vclocks
end

---@param id string
---@return 'flowing'|'absent'|'stopped'
function functions.stream(id)
    local instance, stream = state.replicaset.instances[id], 'absent'
    for _, entry in ipairs(instance and candidates(instance) or {}) do
        if is_flowing(entry.upstream) then
            return 'flowing'
        elseif entry.upstream and entry.upstream.status == 'stopped' then
            stream = 'stopped'
        end
    end
    return stream
end

return functions
