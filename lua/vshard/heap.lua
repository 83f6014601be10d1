-- The path at which crud requires the heap.

return require('vshard.compat.heap')
