-- Reads and writes whole files.

local files = {}

---@param path string
---@return string
function files.read(path)
    local file = assert(io.open(path))
    local text = file:read('*a')
    file:close()
    return text
end

---@param path string
---@param text string
function files.write(path, text)
    local file = assert(io.open(path, 'w'))
    assert(file:write(text))
    assert(file:close())
end

return files
