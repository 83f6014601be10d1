-- The stored procedures that the benchmark calls on a storage, added to its `app`.

local procedures = {}

function procedures.install()
    -- Touches no data, so that a call costs only its way there and back.
    function app.answer(payload, number)
        return #payload + number
    end

    function app.fetch(id)
        return box.space.kv:get(id)
    end

    function app.write_twice(row, seconds)
        box.space.kv:replace(row)
        require('fiber').sleep(seconds)
        return box.space.kv:replace(row)[1]
    end

    -- An insert fails on a key that exists, so a write that runs twice is noticed.
    local name = os.getenv('NODE_NAME')
    function app.write(row)
        return { box.space.kv:insert(row)[1], name }
    end
end

return procedures
