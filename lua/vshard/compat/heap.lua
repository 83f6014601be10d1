-- The priority queue that crud merges pages with. Items are tables; each one holds its place
-- in `index` while it is in the heap, and -1 afterwards.

---@class vshard.Heap
---@field data table[]
---@field package precedes fun(a: any, b: any): boolean
local Heap = {}
Heap.__index = Heap

local OUTSIDE = -1

---@param items table[]
---@param a table
---@param b table
local function exchange(items, a, b)
    a.index, b.index = b.index, a.index
    items[a.index], items[b.index] = a, b
end

-- Restores the order after the priority of `item` has changed.
---@param item table
function Heap:update(item)
    local items, precedes = self.data, self.precedes
    while item.index > 1 do
        local parent = items[math.floor(item.index / 2)]
        if not precedes(item, parent) then
            break
        end
        exchange(items, item, parent)
    end
    while true do
        local child, sibling = items[2 * item.index], items[2 * item.index + 1]
        if sibling and precedes(sibling, child) then
            child = sibling
        end
        if not (child and precedes(child, item)) then
            return
        end
        exchange(items, item, child)
    end
end

---@param item table
function Heap:push(item)
    item.index = #self.data + 1
    self.data[item.index] = item
    self:update(item)
end

---@param item table which must be in the heap
function Heap:remove(item)
    local last = self.data[#self.data]
    exchange(self.data, item, last)
    self.data[item.index] = nil
    item.index = OUTSIDE
    if last ~= item then
        self:update(last)
    end
end

---@param item table which may have left the heap, or never have entered it
function Heap:remove_try(item)
    if self.data[item.index] == item then
        self:remove(item)
    end
end

---@return table?
function Heap:top()
    return self.data[1]
end

---@return table?
function Heap:pop()
    local top = self:top()
    if top then
        self:remove(top)
    end
    return top
end

function Heap:remove_top()
    self:pop()
end

function Heap:update_top()
    if self:top() then
        self:update(self:top() --[[@as table]])
    end
end

---@return integer
function Heap:count()
    return #self.data
end

local heap = {}

---@param precedes fun(a: any, b: any): boolean whether `a` comes out before `b`
---@return vshard.Heap
function heap.new(precedes)
    return setmetatable({ data = {}, precedes = precedes }, Heap)
end

return heap
