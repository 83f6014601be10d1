-- Refuses Lua files of another release than the native library, which a process never unloads.
-- It runs before a load or a reload changes anything, so the code that is running goes on.

local native = require('vshard.native')

local check = {}

---The release of the files that are on disk now.
---@return string
local function release_on_disk()
    package.loaded['vshard.release'] = nil
    return (require('vshard.release'))
end

---@return table<string, table> kept See reload.lua, which may be of another release by now.
local function kept_tables()
    return rawget(_G, '__vshard_rs') or {}
end

---Puts back the modules that were forgotten for the sake of the reload.
---@param name string
local function restore(name)
    local kept = kept_tables()
    package.loaded[name] = kept[(name:gsub('^vshard%.', '')) .. '.module']
    for other, module in pairs(kept.modules or {}) do
        package.loaded[other] = package.loaded[other] or module
    end
end

---Raises an error if the releases differ.
---@param name string The module that is being loaded.
function check.before(name)
    local release = release_on_disk()
    if release ~= native.VERSION then
        restore(name)
        local text = "vshard's Lua files are of release %s, but its native library is of %s. "
            .. 'Install both from one release and restart: a reload cannot replace the library'
        error(text:format(release, native.VERSION), 0)
    end
end

---Notes the modules of a load that went well, for a refused reload to put back.
---@param root table The module `vshard`.
---@return table root
function check.after(root)
    local modules = { vshard = root }
    for name, module in pairs(package.loaded) do
        if type(name) == 'string' and name:find('^vshard%.') then
            modules[name] = module
        end
    end
    kept_tables().modules = modules
    return root
end

return check
