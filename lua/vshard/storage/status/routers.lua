-- The routers that are connected to this storage, for the cluster's status: see
-- src/status/routers.rs. Ours introduce themselves in each check. Any other is known by its
-- listings of the buckets.

local host = require('vshard.host')
local native = require('vshard.native')
local state = require('vshard.storage.state')

-- A router that has missed so many checks, and so many seconds more, has gone without closing.
local MISSED_CHECKS, GRACE = 3, 10
local LONGEST_TEXT = 1000

---@alias vshard.SeenRouter { host: string, heard_at: number, card: table?, outline: table? }

---@type table<integer, vshard.SeenRouter> By session.
local seen = require('vshard.reload').keep('storage.routers', {})

---@type table<vshard.Config, string>
local digests = setmetatable({}, { __mode = 'k' })

local routers = {}

---@return vshard.SeenRouter?
local function note_caller()
    local session = box.session.id()
    -- A request may be served after its connection has closed, and then has no peer.
    local ok, peer = not seen[session], nil
    if ok then
        ok, peer = pcall(box.session.peer)
    end
    if ok and peer and box.session.type() == 'binary' then
        seen[session] = { host = peer:match('^(.*):%d+$') or 'localhost', heard_at = 0 }
    end
    if seen[session] then
        seen[session].heard_at = host.clock()
    end
    return seen[session]
end

---@param given any
---@return table? card Nil unless the status can read it.
local function read_card(given)
    if
        type(given) ~= 'table'
        or type(given.interval) ~= 'number'
        or type(given.pid) ~= 'number'
    then
        return nil
    end
    local card = { interval = given.interval, pid = given.pid }
    for _, field in ipairs({ 'id', 'name', 'version', 'digest' }) do
        if type(given[field]) ~= 'string' or #given[field] > LONGEST_TEXT then
            return nil
        end
        card[field] = native.printable(given[field])
    end
    return card.pid >= 0 and card.pid < 2 ^ 32 and card.pid % 1 == 0 and card or nil
end

---@param digest string
---@return table? outline That of a router's config.
local function find_outline(digest)
    for _, router in pairs(seen) do
        if router.outline and router.card.digest == digest then
            return router.outline
        end
    end
end

---Notes a router's check.
---@param given any Its card.
---@param outline? true|table True if it offers the outline of its config.
---@return true? wants_outline
function routers.note_check(given, outline)
    local card = read_card(given)
    local router = card and note_caller()
    if not (card and router) then
        return nil
    elseif type(outline) == 'table' then
        router.outline = outline
    elseif router.card and router.card.digest ~= card.digest then
        router.outline = nil
    end
    router.card = card
    if outline == true and state.is_master and not router.outline then
        local config = state.config
        digests[config] = digests[config] or native.outline_digest(config.native)
        if card.digest ~= digests[config] then
            router.outline = find_outline(card.digest)
            return not router.outline or nil
        end
    end
end

---Notes a listing of the buckets.
---@param opts any
function routers.note_listing(opts)
    if type(opts) == 'table' and not opts.is_introduced then
        note_caller()
    end
end

---@param session integer
function routers.forget(session)
    seen[session] = nil
end

---@param digest string
---@return table
function routers.outline(digest)
    return find_outline(digest) or error('No router has given this storage that config', 0)
end

---@return table[]
function routers.list()
    local list, now = {}, host.clock()
    for session, router in pairs(seen) do
        local age, card = now - router.heard_at, router.card
        if not box.session.exists(session) then
            seen[session] = nil
        elseif not card or age < MISSED_CHECKS * card.interval + GRACE then
            table.insert(list, { host = router.host, age = age, card = card })
        end
    end
    return list
end

return routers
