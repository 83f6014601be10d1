-- How to wait, log and encode in the Lua that loaded the module.

---@class vshard.Cond
---@field wait fun(self, timeout: number): boolean False if the time ran out.
---@field signal fun(self)
---@field broadcast fun(self)

---@class vshard.Host
---@field is_tarantool boolean
---@field FOREVER number The longest wait, in seconds.
---@field NULL any A nil inside a table.
---@field wire vshard.Wire
---@field clock fun(): number
---@field time fun(): number Seconds since 1970, perhaps whole ones.
---@field cond fun(): vshard.Cond
---@field quick_cond fun(): vshard.QuickCond One to keep and use again.
---@field wait fun(key: any, timeout: number): number Waits on one of those. Returns the deadline.
---@field spawn fun(name: string, fn: function, ...): any It starts once the caller waits.
---@field cancel fun(fiber: any) Has a fiber raise an error in its wait, where that can be done.
---@field sleep fun(seconds: number)
---@field iowait fun(descriptor: integer, mode: 'R'|'W', timeout: number)
---@field check_cancelled fun()
---@field catch_up? fun() Where fibers run only while a call waits: runs those that are due.
---@field extension? fun(kind: integer, data: string): table Where the host has no such types.
---@field is_opaque? fun(value: table): boolean There, a table may stand for one value.
---@field check_support? fun(role: vshard.Role) This and the next two are from private.lua.
---@field cluster_config? fun(): vshard.ClusterConfig?
---@field worker_of? fun(conn: any): any
---@field log fun(level: 'info'|'warn'|'error', line: string)
---@field unpack function
---@field new_array fun(size: integer): any[] An empty table, with room for that many.
---@field is_null fun(value: any): boolean
---@field lower fun(value: any): any A null as nil, and a 64-bit integer as a number.
---@field is_box_error fun(value: any): boolean
---@field client_error fun(code: integer, message: string?): any
---@field reply_timeout fun(): any The error that `net.box` would give for a late reply.
---@field to_json fun(value: any): string
---@field from_json fun(text: string): any
---@field key_as_text fun(part: any): string What `strcrc32` hashes.
---@field key_as_msgpack fun(part: any): string What `mpcrc32` hashes, unless it is a string.

---@type vshard.Host
local host = require(rawget(_G, '_TARANTOOL') and 'vshard.host.tarantool' or 'vshard.host.plain')

host.FOREVER = 1e9

return host
