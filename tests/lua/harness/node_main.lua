-- The script of a node: it runs the functions that a test sends, and ends with that test.

local channel = require('harness.channel')
local fiber = require('fiber')
local socket = require('socket')

rawset(_G, 'vshard', require('vshard'))
rawset(_G, 'app', require('harness.app'))
require('harness.counters')

local function describe(err)
    local ok, text = pcall(tostring, err)
    return ok and text or 'an error that cannot be printed'
end

socket.tcp_server('unix/', 'control.sock', function(peer)
    while true do
        local request = channel.receive(peer)
        if request == nil then
            return
        end
        local code = assert(loadstring(request.code))
        local reply = channel.pack(xpcall(code, describe, channel.unpack(request.args)))
        local sent, err = pcall(channel.send, peer, reply)
        if not sent then
            channel.send(peer, { false, describe(err) })
        end
    end
end)

-- The test holds the other end of standard input, so it closes when the test is gone.
fiber.create(function()
    repeat
        fiber.testcancel()
    until socket.iowait(0, 'R', 60) == 'R'
    os.exit(1)
end)
