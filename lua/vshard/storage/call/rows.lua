-- One write to the rows of many buckets, under a reference to each. The function is given only the
-- rows whose buckets take writes here, so the router knows that the others have not been written.

local driver = require('vshard.driver')
local invoke = require('vshard.storage.invoke')
local refs = require('vshard.storage.bucket.refs')
local state = require('vshard.storage.state')

---With neither `values` nor `failure`, the function has not run.
---@class vshard.RowsAnswer
---@field refusals vshard.Error[] One for each bucket that takes no writes. If the function has
---not run, the first is the reason.
---@field values? any[] The function's first three.
---@field failure? vshard.Error What it has raised.

---@param items any[]
---@param buckets integer[]
---@param is_served table<integer, boolean>
---@return any[]
local function served_items(items, buckets, is_served)
    local kept = {}
    for i, id in ipairs(buckets) do
        if is_served[id] then
            kept[#kept + 1] = items[i]
        end
    end
    return kept
end

---@param value any
---@return any
local function or_null(value)
    return type(value) == 'nil' and box.NULL or value
end

---@param buckets integer[] Of each row.
---@param is_whole boolean The rows must not be parted, but for those whose buckets have left.
---@param name string
---@param args any[]
---@param columns integer[] The places in `args` of the arrays that have an item for each row.
---@return vshard.RowsAnswer?, vshard.Error?
return function(buckets, is_whole, name, args, columns)
    refs.await_opening()
    if state.is_taking_over then
        driver.finish(state.core:await_take_over())
    end
    if not state.takes_writes then
        return state.core:not_master()
    end
    -- Nothing yields from here until the function runs, which may take references of its own.
    local refusals, served, is_served, is_held_back = {}, {}, {}, false
    for _, id in ipairs(buckets) do
        if is_served[id] == nil then
            local refusal = refs.refusal(id, true)
            is_served[id] = refusal == nil
            if not refusal then
                table.insert(served, id)
            elseif is_whole and refusal.name ~= 'WRONG_BUCKET' then
                is_held_back = true
                table.insert(refusals, 1, refusal)
            else
                table.insert(refusals, refusal)
            end
        end
    end
    if is_held_back or not served[1] then
        return { refusals = refusals }
    elseif refusals[1] then
        for _, column in ipairs(columns) do
            args[column] = served_items(args[column], buckets, is_served)
        end
    end
    for _, id in ipairs(served) do
        refs.take(id, true)
    end
    local ok, first, second, third = invoke(name, args)
    local failure = not ok and first or nil
    for _, id in ipairs(served) do
        failure = select(2, refs.drop(id, true)) or failure
    end
    if failure then
        return { refusals = refusals, failure = failure }
    end
    return { refusals = refusals, values = { or_null(first), or_null(second), or_null(third) } }
end
