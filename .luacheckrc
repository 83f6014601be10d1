std = 'luajit'
max_line_length = 100
self = false
read_globals = {
    '_TARANTOOL',
    'tonumber64',
    box = { other_fields = true, read_only = false },
    math = { fields = { 'tointeger', 'type' } },
    os = { fields = { 'environ', 'setenv' } },
    table = { fields = { 'copy', 'deepcopy', 'equals', 'new', 'pack', 'unpack' } },
}
include_files = { '**/*.lua', 'rockspec/*', '.luacheckrc' }
exclude_files = { '.rocks', '.tools', 'target', 'build' }

-- Functions shipped to a node run there, among its globals.
files['tests'] = { globals = { 'vshard', 'app' } }
files['benches'] = { globals = { 'vshard', 'app' } }
