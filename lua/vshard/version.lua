-- Tarantool versions such as `2.10.0-beta2-86-gc9673f3`, as values that `<`, `<=` and `==` order.

---@class vshard.Version
---@field id_major integer
---@field id_middle integer
---@field id_minor integer
---@field rel_type? string the stage before the release, such as `beta`
---@field rel_num integer the number of that stage
---@field id_commit integer commits since the tag
local Version = {}

local STAGES = { entrypoint = 1, alpha = 2, beta = 3, rc = 4 }
local RELEASED = 5

-- A text that sorts as the version does.
---@param v vshard.Version
---@return string
local function rank(v)
    return ('%020d'):rep(6):format(
        v.id_major,
        v.id_middle,
        v.id_minor,
        STAGES[v.rel_type] or RELEASED,
        v.rel_num,
        v.id_commit
    )
end

function Version.__eq(a, b)
    return rank(a) == rank(b)
end

function Version.__lt(a, b)
    return rank(a) < rank(b)
end

function Version.__le(a, b)
    return rank(a) <= rank(b)
end

function Version:__tostring()
    local stage = self.rel_type
        and '-' .. self.rel_type .. (self.rel_num > 0 and self.rel_num or '')
    local release = ('%d.%d.%d'):format(self.id_major, self.id_middle, self.id_minor)
    return ('%s%s-%d'):format(release, stage or '', self.id_commit)
end

local version = {}

---@param major integer
---@param middle integer
---@param minor integer
---@param stage? string
---@param stage_number? integer
---@param commits? integer
---@return vshard.Version
function version.new(major, middle, minor, stage, stage_number, commits)
    if not (major and middle and minor) then
        error('a version needs three numbers', 2)
    end
    return setmetatable({
        id_major = major,
        id_middle = middle,
        id_minor = minor,
        rel_type = stage,
        rel_num = stage_number or 0,
        id_commit = commits or 0,
    }, Version)
end

---@param digits? string
---@return integer
local function integer(digits)
    return math.floor(tonumber(digits or '') or 0)
end

-- Raises an error unless `text` begins with three numbers.
---@param text string
---@return vshard.Version
function version.parse(text)
    local major, middle, minor, suffix = text:match('^(%d+)%.(%d+)%.(%d+)[^-]*(.*)')
    if not major then
        error(('%q is not a version'):format(text), 2)
    end
    local stage, stage_number, after_stage = suffix:match('^%-(%a+)(%d*)[^-]*(.*)')
    return version.new(
        integer(major),
        integer(middle),
        integer(minor),
        stage,
        integer(stage_number),
        integer((after_stage or suffix):match('^%-(%d+)'))
    )
end

return version
