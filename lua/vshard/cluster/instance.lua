-- One storage as this process sees it: what the monitor last reported, and the link to it.

local Link = require('vshard.cluster.link')
local consts = require('vshard.consts')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')

-- After a link fails while the monitor's connection is well, the next one waits this long.
local REOPEN_PAUSE = 0.05
-- The link to an instance that is closing lasts this much longer, for a map-reduce call that is
-- between its two requests.
local CLOSING_TIME = 0.05

---@alias vshard.Life 'running'|'stopping'|'closing'|'closed' See src/protocol/wire/role.rs.

---@class vshard.InstanceView
---@field is_connected? boolean
---@field is_master? boolean
---@field is_taking_over? boolean
---@field switchover? integer Present while it hands the role of master over.
---@field successor? string The instance that it has handed that role over to.
---@field life? vshard.Life Present if it announces its own stop.
---@field last_word? { life: vshard.Life } It outlasts the connection.
---@field is_ours? boolean It understands our own commands. Any other is treated as upstream's.
---@field has_row_calls? boolean It serves `call_on_rows`.
---@field lacks_count? boolean It serves `store_bucket_count`, and has no count stored.
---@field is_lagging? boolean
---@field trouble? { kind: string, text: string, wrong_name: table?, is_refused: true? }
---@field bucket_count? integer
---@field highest_bucket? integer

---@class vshard.Instance
---@field id string
---@field label string How messages name it.
---@field options vshard.InstanceOptions
---@field replicaset vshard.Replicaset
---@field view vshard.InstanceView
---@field link? vshard.Link Open or connecting.
---@field link_error? string Why the last one ended.
---@field network_timeout number The default timeout of a direct write.
---@field net_box? vshard.NetBox A `net.box` connection, if someone has asked for one.
---@field is_removed? boolean
---@field lacks_receipts? boolean When it last answered, it ran a release that keeps none.
---@field private reopen_at number
local Instance = require('vshard.reload').class('Instance')

---@param replicaset vshard.Replicaset
---@param id string
---@return vshard.Instance
function Instance.new(replicaset, id)
    return setmetatable({
        id = id,
        replicaset = replicaset,
        view = {},
        reopen_at = 0,
        network_timeout = consts.CALL_TIMEOUT_MIN,
    }, Instance)
end

---@param options vshard.InstanceOptions
function Instance:configure(options)
    local is_named_apart = options.name and options.name ~= self.id
    local details = (is_named_apart and options.name .. ', ' or '') .. options.uri.safe
    self.options, self.label = options, ('%s (%s)'):format(self.id, details)
end

---An anonymous replica cannot become master. The config tells, so this holds while it is down.
---@return boolean
function Instance:is_anonymous()
    return self.options.is_anonymous
end

---The monitor has tried to reach it, and has failed.
---@return boolean
function Instance:is_down()
    return self.view.trouble ~= nil and not self.view.is_connected
end

---It is about to exit, and is to get no more calls.
---@return boolean
function Instance:is_closing()
    return self.view.life == 'closing' or self.view.life == 'closed'
end

---The error for an instance that lacks the name which the config gives it.
---@return vshard.Error?
function Instance:misnamed()
    local wrong = self.view.trouble and self.view.trouble.wrong_name
    return wrong and errors.new('INSTANCE_NAME_MISMATCH', self.id, wrong.found)
end

---The instance and its state, as a sentence.
---@return string
function Instance:describe()
    local view = self.view
    local state = 'is read-only, or not marked as master'
    if view.trouble then
        state = view.trouble.text
    elseif not view.is_connected then
        state = 'has not answered yet'
    elseif self:is_closing() then
        state = 'is shutting down'
    elseif view.is_master then
        state = 'says that it is master'
    elseif view.is_taking_over then
        state = 'is taking over, and waits for the changes of the other instances'
    end
    return self.label .. ' ' .. state
end

---Why there is no open link to it.
---@return string
function Instance:describe_outage()
    local trouble = self.view.trouble
    local cause = trouble and trouble.text or self.link_error
    return self.label .. ' ' .. (cause or 'has not answered yet')
end

---@param view vshard.InstanceView
function Instance:update(view)
    local old, was_connected = self.view.trouble, self.view.is_connected
    self.view = view
    if view.is_connected and not view.trouble then
        self.lacks_receipts = view.life == nil
    end
    if self.net_box and view.is_connected and not was_connected then
        self.net_box:refresh()
    end
    if view.trouble and (not old or old.text ~= view.trouble.text) then
        log.warn('instance %s %s', self.label, view.trouble.text)
    elseif old and not view.trouble and view.is_connected then
        log.info('instance %s is back', self.label)
    end
    if self.link and self:is_down() then
        self:forget_link(self.link, view.trouble.text)
    elseif self.link and self:is_closing() then
        self:release_link()
    end
end

---It has a link, or opening one is not known to be futile.
---@return boolean
function Instance:can_connect()
    return self.link ~= nil
        or not (self.is_removed or self:is_down() or self:is_closing())
            and host.clock() >= self.reopen_at
end

---The link to the instance, which may still be connecting. Nil if connecting is futile now.
---@return vshard.Link?
function Instance:connect()
    if not self.link and self:can_connect() then
        self.link = Link.new(self)
        self.replicaset.cluster:open(self.link)
    end
    return self.link
end

---@param link vshard.Link
local function retire(link)
    if link.lease then
        link.lease:revoke()
    end
    link:retire()
end

---Gives a link no more calls. Those in flight go on.
---@param link vshard.Link
---@param reason string
function Instance:forget_link(link, reason)
    if self.link == link then
        self.link, self.link_error, self.reopen_at = nil, reason, host.clock() + REOPEN_PAUSE
        retire(link)
        link:give_up_repeatable(reason)
        self.replicaset:recheck()
        self.replicaset:refresh()
    end
end

---@private
function Instance:release_link()
    local link = self.link --[[@as vshard.Link]]
    self.link, self.link_error = nil, 'is shutting down'
    if link.lease then
        link.lease:revoke()
    end
    host.spawn('vshard.link.closing', function()
        pcall(host.sleep, CLOSING_TIME)
        link:retire()
    end)
end

---Tarantool has said that it is exiting, and waits for the link to close. An instance that
---announces its own stop serves calls until it says otherwise.
---@param link vshard.Link
function Instance:note_shutdown(link)
    if self.view.life then
        self.replicaset:recheck()
    else
        self:forget_link(link, 'is shutting down')
    end
end

function Instance:close_net_box()
    local net_box = self.net_box
    if net_box then
        -- Whoever holds an object of a removed instance finds its connection closed, not nil.
        self.net_box = self.is_removed and net_box or nil
        net_box:close()
    end
end

---Gives up the connections.
function Instance:disconnect()
    local link = self.link
    self.link, self.view = nil, {}
    if link then
        retire(link)
    end
    self:close_net_box()
end

return Instance
