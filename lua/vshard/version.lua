-- The path at which other packages require the version parser.

return require('vshard.compat.version')
