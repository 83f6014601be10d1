-- Like `box.atomic`, which on Tarantool 3 would turn an error table into text.

---@param job function
---@param opts? table For `box.begin`.
---@return any result Its first.
return function(job, opts)
    box.begin(opts)
    local ok, result = pcall(job)
    if not ok then
        box.rollback()
        error(result, 0)
    end
    box.commit()
    return result
end
