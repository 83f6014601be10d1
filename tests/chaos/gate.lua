-- A TCP proxy on loopback in front of one address, which can reset, stall and forget connections.

local errno = require('errno')
local fiber = require('fiber')
local socket = require('socket')

-- A server would log its start and its end.
require('log').level(2)

local CHUNK_BYTES = 16 * 1024
local WRITE_TIME = 0.1

local Gate = {}
Gate.__index = Gate

function Gate.open(address, target)
    local self = setmetatable({ target = target, pipes = {}, changed = fiber.cond() }, Gate)
    self.address = address
    self:set_listening(true)
    return self
end

-- While it does not listen, new connections are refused, as by a process that is gone.
function Gate:set_listening(should_listen)
    local host, port = self.address:match('(.+):(%d+)')
    if should_listen and not self.listener then
        self.listener = assert(socket.tcp_server(host, port, function(client)
            self:serve(client)
        end))
    elseif self.listener and not should_listen then
        self.listener:close()
        self.listener = nil
    end
end

-- Copies one direction until its source ends or the pipe is cut.
function Gate:pump(pipe, from, to)
    while not pipe.is_cut and from:readable() do
        local bytes = from:sysread(CHUNK_BYTES)
        if bytes == '' or not bytes and from:errno() ~= errno.EAGAIN then
            break
        end
        if self.marker and bytes and bytes:find(self.marker, 1, true) then
            pipe.marker = self.marker
            if self.on_marker then
                self.on_marker()
            end
        end
        while self.is_stalled and not pipe.is_cut do
            self.changed:wait()
        end
        while bytes and bytes ~= '' and not pipe.is_cut and not pipe.is_forgotten do
            local count = to:syswrite(bytes)
            if count then
                bytes = bytes:sub(count + 1)
            elseif to:errno() ~= errno.EAGAIN then
                return
            else
                to:writable(WRITE_TIME)
            end
        end
    end
end

-- Shutting the reading side down wakes a pump, and sends nothing.
function Gate:cut(pipe)
    pipe.is_cut = true
    pipe.client:shutdown('R')
    if pipe.server then
        pipe.server:shutdown('R')
    end
    self.changed:broadcast()
end

function Gate:serve(client)
    local server = socket.tcp_connect(self.target:match('(.+):(%d+)'))
    if not server then
        return
    end
    local pipe = { client = client, server = server }
    self.pipes[pipe] = true
    client:setsockopt('tcp', 'TCP_NODELAY', true)
    server:setsockopt('tcp', 'TCP_NODELAY', true)
    local replies = fiber.new(function()
        self:pump(pipe, server, client)
        if not pipe.is_forgotten then
            self:cut(pipe)
        end
        pipe.server = nil
        server:close()
    end)
    replies:set_joinable(true)
    self:pump(pipe, client, server)
    self:cut(pipe)
    replies:join()
    self.pipes[pipe] = nil
end

-- Both ends of every connection get a reset.
function Gate:reset()
    for pipe in pairs(self.pipes) do
        if not pipe.is_forgotten and pipe.server then
            pipe.client:linger(true, 0)
            pipe.server:linger(true, 0)
            self:cut(pipe)
        end
    end
end

-- While it is stalled, bytes are held back, and none is lost.
function Gate:set_stalled(is_stalled)
    self.is_stalled = is_stalled
    self.changed:broadcast()
end

-- A connection that carries this text from now on gets it as its `marker`. Then `on_marker` runs,
-- before the text has passed.
function Gate:watch_for(marker, on_marker)
    self.marker, self.on_marker = marker, on_marker
end

-- The connections that `pick` chooses carry nothing from now on, and their clients are never
-- told. The function that is returned tells the server, as its keepalive would.
function Gate:forget(pick)
    local forgotten = {}
    for pipe in pairs(self.pipes) do
        if pick(pipe) then
            pipe.is_forgotten = true
            table.insert(forgotten, pipe)
        end
    end
    return function()
        for _, pipe in ipairs(forgotten) do
            if pipe.server then
                pipe.server:shutdown('R')
            end
        end
    end
end

function Gate:close()
    self:set_listening(false)
    for pipe in pairs(self.pipes) do
        self:cut(pipe)
    end
end

return Gate
