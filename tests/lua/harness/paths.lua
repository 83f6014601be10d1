-- Where the code under test and the programs that run it are.

local fio = require('fio')

local paths = {}

paths.suites = fio.dirname(fio.dirname(fio.abspath(debug.getinfo(1, 'S').source:sub(2))))
paths.root = fio.dirname(fio.dirname(paths.suites))

-- Nodes run on the binary that runs the tests, so that they can load its bytecode.
paths.tarantool = fio.readlink('/proc/self/exe')

-- The previous release, laid out like the root. `make previous` builds it.
paths.previous = os.getenv('VSHARD_PREVIOUS') or paths.root .. '/build/previous'

-- The root of a release. With OURS=previous in the environment, 'ours' is the previous one too.
function paths.release(kind)
    if kind == 'first' then
        return assert(os.getenv('VSHARD_FIRST'), 'VSHARD_FIRST is not set')
    end
    return (kind == 'previous' or os.getenv('OURS') == 'previous') and paths.previous or paths.root
end

-- The search paths that make `require('vshard')` load 'ours', 'previous', 'first' or 'upstream'.
function paths.environment(kind, lua_version)
    local env, root = os.environ(), paths.release(kind)
    local code = kind == 'upstream' and assert(env.VSHARD_UPSTREAM, 'VSHARD_UPSTREAM is not set')
        or root .. '/lua'
    env.LUA_PATH = ('%s/?.lua;%s/?/init.lua;%s/?.lua;%s;'):format(
        code,
        code,
        paths.suites,
        env.CRUD_LUA_PATH and env.CRUD_LUA_PATH .. ';' or ''
    )
    env.LUA_CPATH = ('%s/build/%s/?.so;;'):format(root, lua_version or '5.1')
    return env
end

return paths
