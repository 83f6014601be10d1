-- The settings and the sums of the long runs.

local tally = {}

-- A whole number from the environment. Anything else there ends the program.
function tally.setting(name, default)
    local text = os.getenv(name) or ''
    if text ~= '' and not text:match('^[1-9]%d*$') then
        io.stderr:write(name, ' must be a whole number above 0\n')
        os.exit(2)
    end
    return tonumber(text) or default
end

function tally.add(sums, counts)
    for name, count in pairs(counts) do
        sums[name] = (sums[name] or 0) + count
    end
end

function tally.list(counts)
    local parts = {}
    for name, count in pairs(counts) do
        table.insert(parts, ('%s %d'):format(name:gsub('_', ' '), count))
    end
    table.sort(parts)
    return table.concat(parts, ', ')
end

return tally
