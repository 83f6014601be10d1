-- An application: it connects to the router, and writes and reads a row through crud.

local options = { user = 'shop', password = os.getenv('SHOP_PASSWORD') }
local router = require('net.box').connect('127.0.0.1:3300', options)

---@param name string
---@param ... any
---@return any[] rows
local function crud(name, ...)
    local result, err = router:call('crud.' .. name, { ... })
    if err ~= nil then
        error(err.str, 0)
    end
    return result.rows
end

-- crud fills in the bucket id. A timeout that is longer than an election waits one out.
crud('replace', 'customers', { 42, box.NULL, 'Ada' }, { timeout = 10 })
print('Customer 42 is ' .. crud('get', 'customers', 42, { mode = 'write', timeout = 10 })[1][3])
os.exit(0)
