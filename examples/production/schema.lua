-- The role that creates the shop's spaces. Every storage has it, and whichever is elected master
-- does the work. A space is sharded because it has an index named `bucket_id`.

---@param name string
---@param engine 'memtx'|'vinyl'
---@param fields [string, string][] Those after the id and the bucket id.
local function create(name, engine, fields)
    local space = box.schema.space.create(name, {
        engine = engine,
        format = { { 'id', 'unsigned' }, { 'bucket_id', 'unsigned' }, unpack(fields) },
        -- An acknowledged write is on a quorum, and so survives an election.
        is_sync = true,
        if_not_exists = true,
    })
    space:create_index('id', { if_not_exists = true })
    space:create_index(
        'bucket_id',
        { parts = { 'bucket_id' }, unique = false, if_not_exists = true }
    )
end

local watcher

local role = {}

function role.validate() end

function role.apply()
    watcher = watcher
        or box.watch('box.status', function(_, status)
            if not status.is_ro then
                create('customers', 'memtx', { { 'name', 'string' } })
                create(
                    'orders',
                    'vinyl',
                    { { 'customer_id', 'unsigned' }, { 'cents', 'unsigned' } }
                )
            end
        end)
end

function role.stop()
    watcher = watcher and watcher:unregister()
end

return role
