-- The application of the test clusters, known as `app` on every node: one sharded space, `kv`.

local fiber = require('fiber')

local app = {}

function app.create_space(name, engine)
    local space = box.schema.space.create(name, {
        engine = engine,
        if_not_exists = true,
        format = {
            { 'id', 'unsigned' },
            { 'bucket_id', 'unsigned' },
            { 'value', 'any', is_nullable = true },
        },
    })
    space:create_index('pk', { if_not_exists = true })
    space:create_index(
        'bucket_id',
        { parts = { 2, 'unsigned' }, unique = false, if_not_exists = true }
    )
end

function app.put(id, bucket_id, value)
    box.space.kv:replace({ id, bucket_id, value })
    return true
end

-- Fails on a key that exists, so a write that runs twice is noticed.
function app.insert(id, bucket_id, value)
    box.space.kv:insert({ id, bucket_id, value })
    return true
end

function app.get(id)
    local row = box.space.kv:get(id)
    return row and row.value
end

function app.echo(...)
    return ...
end

-- The node's name, after `delay` seconds if given.
function app.whoami(delay)
    if delay then
        fiber.sleep(delay)
    end
    return os.getenv('NODE_NAME')
end

return app
