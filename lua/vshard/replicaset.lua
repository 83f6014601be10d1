-- The path at which crud's test helpers, and the suites modelled on them, require this function.

return { calculate_etalon_balance = require('vshard.compat.etalon_balance') }
