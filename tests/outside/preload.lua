-- Runs first in every Tarantool process of another project's suite, through TT_PRELOAD.

-- The suites replace LUA_PATH for some of their instances.
package.path = os.getenv('OUTSIDE_LUA_PATH') .. ';' .. package.path

-- Both `box.cfg` and a cluster config read this. A build with no feedback daemon refuses it.
if box.internal.feedback_daemon then
    os.setenv('TT_FEEDBACK_ENABLED', 'false')
end

-- Tarantool listens on every interface if it is given a port alone, as it is by a test of crud's
-- and by luatest's `net_box_port`.
local configure = box.cfg
box.cfg = function(options)
    if type(options) == 'table' and tostring(options.listen):find('^%d+$') then
        options = table.copy(options)
        options.listen = '127.0.0.1:' .. options.listen
    end
    return configure(options)
end
