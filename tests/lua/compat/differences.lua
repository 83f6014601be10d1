-- Where we differ from upstream on purpose. `call` and `fact` are Lua patterns for the label of
-- a probe and the path of a fact in it. An `added` difference covers only facts that upstream
-- does not have. docs/migration.md tells users of each.

return {
    -- An error says why, and there are more kinds of errors.
    { call = '', fact = '^2%.reason$', added = true },
    { call = '', fact = '2]?%.func$', added = true },
    { call = '', fact = '2]?%.bucket_id$', added = true },
    { call = '', fact = '2]?%.instance$', added = true },
    { call = '', fact = '2]?%.attempts$', added = true },
    { call = '', fact = '2]?%.waited_for$', added = true },
    { call = '^error.code', fact = '', added = true },
    -- Reports say more.
    { call = '^storage.info: the keys', fact = '^1%.rebalancer%.', added = true },
    { call = '^storage.info', fact = '%.master%.state$', added = true },
    { call = '^storage.info', fact = '%.master%.uuid$', added = true },
    { call = '^consts.DEFAULT_REBALANCER_MAX_SENDING', fact = '^1$' },
    -- A null or a tuple is taken for the list of arguments.
    { call = ': arguments are null', fact = '' },
    { call = ': arguments are a tuple', fact = '' },
    -- Mistakes that fail on both, with another type or code.
    { call = '^replicaset.callrw: arguments are a map', fact = '^2%.' },
    { call = ': mode is an unknown word', fact = '^2%.' },
    -- With return_raw, upstream leaves a routed call's error encoded, and so does not act on it.
    { call = '^router.callrw: return_raw, .*raises', fact = '^2' },
    { call = '^router.callrw: return_raw, an unknown function', fact = '^2' },
    -- Upstream's loop ends in silence when its time runs out.
    { call = '^future.pairs: pending, routed', fact = '', added = true },
}
