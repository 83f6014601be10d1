-- A storage's side of crud's scans: runs crud's own function under a view, and keeps the rows of
-- other replicasets' buckets out of its answer. Where nothing is hidden, the answer is crud's.

local crud = require('vshard.compat.crud')
local errors = require('vshard.error')
local filters = require('vshard.compat.crud.filters')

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

---For a select that takes no more rows than one page has. crud would ask for the next page all the
---same, and the view would keep its buckets for a scan that has ended.
---@param run vshard.ViewRun
---@param cursor? table
---@param ... any
---@return any ...
local function end_select(run, cursor, ...)
    if cursor then
        run.has_more, cursor.is_end, cursor.after_tuple = false, true, nil
    end
    return cursor, ...
end

---@param run vshard.ViewRun
---@param args any[]
---@return any ...
local function serve_only_page(run, args)
    return end_select(run, serve(run, args))
end

---@alias vshard.CrudCommand fun(ticket: table, args: any[]): ...

---Makes the commands, which return or raise what crud's function does.
---@param view table The module of lua/vshard/storage/call/view.lua.
---@return vshard.CrudCommand any_request, vshard.CrudCommand only_page
return function(view)
    local function command(job)
        return function(ticket, args)
            local globals = rawget(_G, '_crud')
            if not (globals and globals.call_on_storage) then
                box.error(box.error.NO_SUCH_PROC, crud.ENTRY)
            elseif not crud.is_recognised() then
                error(errors.new('CRUD_UNGUARDED', 'this storage has a crud other than 1.7'), 0)
            end
            filters.follow(view.current)
            return view.run(ticket, job, args)
        end
    end
    return command(serve), command(serve_only_page)
end
