-- A storage's side of crud's scans: runs crud's own function under a view, and keeps the rows of
-- other replicasets' buckets out of its answer. Where nothing is hidden, the answer is crud's.

local crud = require('vshard.compat.crud')
local errors = require('vshard.error')

---@type { gen_func: function?, current_run: fun(): vshard.ViewRun? }
local hook = require('vshard.reload').keep('compat.crud.filters', {})

---@param space any
---@param filter? fun(row: any): boolean, boolean Whether a row matches, and whether to stop.
---@param err any
---@return function?, any
local function restrict(space, filter, err)
    local run = hook.current_run()
    if not (filter and run) then
        return filter, err
    end
    local is_visible = run:row_test(space)
    return function(row)
        local is_match, is_end = filter(row)
        return is_match and is_visible(row), is_end
    end
end

---`select` and `count` look up the maker of their filter at each request.
local function hook_filters()
    local filters = package.loaded['crud.compare.filters']
    local make = filters.gen_func --[[@as function]]
    if make ~= hook.gen_func then
        function hook.gen_func(space, ...)
            return restrict(space, make(space, ...))
        end
        filters.gen_func = hook.gen_func
    end
end

---By crud's function, what becomes of its first result.
---@type table<string, fun(run: vshard.ViewRun, args: any[], result: any): any>
local AMENDMENTS = {}

AMENDMENTS['_crud.select_on_storage'] = function(run, _, cursor)
    run.has_more = not cursor.is_end
    return cursor
end

AMENDMENTS['_crud.len_on_storage'] = function(run, args, count)
    local space = box.space[args[3]]
    -- On vinyl it is an estimate, from which nothing can be taken away.
    return space.engine == 'vinyl' and count or run:count_rows(space)
end

AMENDMENTS['_crud.get_border_on_storage'] = function(run, args, result)
    local border, space, index_id, fields = args[3], box.space[args[4]], args[5], args[6]
    if result.err == nil and run:hidden_buckets() then
        local iterator = border == 'min' and 'GE' or 'LE'
        local rows = space.index[index_id]:pairs({}, { iterator = iterator })
        local first = rows:filter(run:row_test(space)):take(1):totable()
        result.res = package.loaded['crud.common.schema'].filter_tuples_fields(first, fields)[1]
    end
    return result
end

---@param run vshard.ViewRun
---@param args any[]
---@param result any
---@param ... any
---@return any ...
local function amend(run, args, result, ...)
    if result ~= nil and AMENDMENTS[args[2]] then
        result = AMENDMENTS[args[2]](run, args, result)
    end
    return result, ...
end

---@param run vshard.ViewRun
---@param args any[]
---@return any ...
local function serve(run, args)
    return amend(run, args, rawget(_G, '_crud').call_on_storage(unpack(args)))
end

---Makes the command, which returns or raises what crud's function does.
---@param view table The module of lua/vshard/storage/call/view.lua.
---@return fun(ticket: table, args: any[]): ...
return function(view)
    hook.current_run = view.current
    return function(ticket, args)
        if not (rawget(_G, '_crud') or {}).call_on_storage then
            box.error(box.error.NO_SUCH_PROC, crud.ENTRY)
        elseif not crud.is_recognised() then
            error(errors.new('CRUD_UNGUARDED', 'this storage has a crud other than 1.7'), 0)
        end
        hook_filters()
        return view.run(ticket, serve, args)
    end
end
