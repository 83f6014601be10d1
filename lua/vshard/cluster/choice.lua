-- Chooses the instance for a request, and waits for a link to it.

local errors = require('vshard.error')
local host = require('vshard.host')

-- A failed link may be opened again after a moment, and no news announces that.
local RETRY_PAUSE = 0.06
-- A read gives an instance this part of its time to accept a connection, then tries another.
local CONNECT_SHARE = 0.25

local NO_ONE = {}

---@param reader vshard.Instance
---@param request vshard.Request
---@return boolean
local function may_try(reader, request)
    if request.needs_reads and not reader.view.is_ours and reader ~= reader.replicaset.master then
        return false
    end
    return not (request.tried or NO_ONE)[reader] and reader:can_connect()
end

---@param replicaset vshard.Replicaset
---@param request vshard.Request
---@return vshard.Instance?
local function pick_reader(replicaset, request)
    local readers, master, tried = replicaset.readers, replicaset.master, request.tried or NO_ONE
    if request.prefers_master and master and not master.view.trouble and not tried[master] then
        return master
    end
    local fittest, turns = replicaset.fittest_readers, replicaset.turns
    local kind = request.prefers_replica and 'replica' or 'any'
    for rank = 1, fittest do
        local index = rank
        if request.is_balanced then
            index = turns[kind] % fittest + 1
            turns[kind] = index
        end
        local reader = readers[index]
        local is_wanted = not (request.prefers_replica and reader == master)
        if is_wanted and may_try(reader, request) then
            return reader
        end
    end
    for _, reader in ipairs(readers) do
        if may_try(reader, request) then
            return reader
        end
    end
    request.tried = nil
    return request.needs_reads and master or readers[1]
end

---@param replicaset vshard.Replicaset
---@param request vshard.Request
---@param instance? vshard.Instance
---@return vshard.Error
local function outage(replicaset, request, instance)
    if instance then
        return errors.no_connection('Instance ' .. instance:describe_outage())
    elseif request.is_write or not (request.is_internal or replicaset.master) then
        return replicaset:missing_master()
    elseif not request.is_internal then
        local text = 'Replicaset %s is out of reach: %s'
        return errors.no_connection(text:format(replicaset.id, replicaset:describe()))
    end
    local err = errors.new('UNREACHABLE_REPLICASET', replicaset.id, request.bucket)
    return errors.because(err, replicaset:describe())
end

---Whether waiting can bring no link.
---@param replicaset vshard.Replicaset
---@param request vshard.Request
---@param instance? vshard.Instance
---@return boolean?
local function is_hopeless(replicaset, request, instance)
    if replicaset.is_removed then
        return true
    elseif instance then
        return instance.is_removed or (request.gives_up_on_dead and instance:is_down())
    end
    return request.is_write and not replicaset.is_auto
end

---Whether a read should stop waiting for this instance's link, and try another instance.
---@param reader vshard.Instance
---@param patience number
---@return boolean
local function is_slow_to_connect(reader, patience)
    return not reader.link or (reader.link.state ~= 'open' and host.clock() >= patience)
end

local choice = {}

---Has a read try the other instances before this one again.
---@param request vshard.Request
---@param instance vshard.Instance
function choice.pass_over(request, instance)
    request.tried = request.tried or {}
    request.tried[instance] = true
end

---An open link for the request. One that must not wait may get a link that is connecting.
---@param replicaset vshard.Replicaset
---@param request vshard.Request
---@return vshard.Link?, vshard.Error?
function choice.link(replicaset, request)
    replicaset:demand()
    local must_not_wait = request.opts and request.opts.is_async
    local reader, patience, has_hurried, has_waited
    while true do
        local instance = request.instance
        if not instance and request.is_write then
            instance = replicaset.master
        elseif not instance then
            if reader and is_slow_to_connect(reader, patience) then
                choice.pass_over(request, reader)
                reader = nil
            end
            if not reader then
                local share = (request.deadline - host.clock()) * CONNECT_SHARE
                reader = pick_reader(replicaset, request)
                patience = host.clock() + math.min(request.attempt_timeout or share, share)
            end
            instance = reader
            if not reader and must_not_wait then
                instance = replicaset.master
            end
        end
        local link = instance and instance:connect()
        if link and (link.state == 'open' or must_not_wait) then
            return link
        end
        -- A wrong name is believed once the instance has had a moment to show another.
        local misnamed = not link and (instance or replicaset):misnamed()
        if not link and not has_hurried then
            has_hurried = true
            replicaset:hurry()
            if request.is_write and not request.instance then
                replicaset:connect_candidates()
            end
        end
        local pause = RETRY_PAUSE
        if reader and link then
            pause = math.max(patience - host.clock(), 0)
        end
        -- A switchover fails no call, so even one that is async waits that out.
        local is_impatient = must_not_wait and not (request.is_write and replicaset:is_switching())
        local deadline = must_not_wait and request.switchover_deadline or request.deadline
        local gives_up = is_impatient or is_hopeless(replicaset, request, instance)
        if gives_up or (misnamed and has_waited) or not replicaset:wait(deadline, pause) then
            return nil, misnamed or outage(replicaset, request, instance)
        end
        has_waited = true
    end
end

---An open link to one instance, for a caller that makes its own requests.
---@param replicaset vshard.Replicaset
---@param instance? vshard.Instance By default, the master.
---@param deadline number
---@return vshard.Link?, vshard.Error?
function choice.link_to(replicaset, instance, deadline)
    local request = { func = '', deadline = deadline, is_write = true, instance = instance }
    return choice.link(replicaset, request)
end

return choice
