-- `Host` on the files of backups: Tarantool's checkpoints, and the restore mark beside them.

local errno = require('errno')
local fio = require('fio')
local host = require('vshard.host')

local MARK = 'vshard_restored'
local CHECKPOINT_PAUSE = 0.05

---@type { signature: integer?, deadline: number }
local kept = require('vshard.reload').keep('storage.backups', { deadline = 0 })

local functions = {}

---@return string
local function mark_path()
    return fio.abspath(fio.pathjoin(box.cfg.memtx_dir, MARK))
end

---Does not yield, as `fio` would.
---@return boolean
function functions.has_restore_mark()
    local file, _, code = io.open(mark_path())
    if file then
        file:close()
    end
    -- A mark that another user has made may be unreadable.
    return file ~= nil or code == errno.EACCES
end

function functions.remove_restore_mark()
    local is_removed, err = fio.unlink(mark_path())
    if not is_removed and functions.has_restore_mark() then
        error(('%s cannot be removed: %s'):format(mark_path(), tostring(err)), 0)
    end
end

---The checkpoint that `box.backup` keeps, if it keeps one.
---@return integer? signature
local function backed_up()
    for _, checkpoint in ipairs(box.info.gc().checkpoints) do
        for _, reference in ipairs(checkpoint.references) do
            if reference == 'backup' then
                return checkpoint.signature
            end
        end
    end
end

---An operator may have ended our backup, and begun one of their own.
local function release()
    if kept.signature and kept.signature == backed_up() then
        box.backup.stop()
    end
    kept.signature = nil
end

---@param directory string
---@return { directory: string, files: string[] }
local function engine_files(directory)
    return { directory = fio.abspath(directory), files = {} }
end

---@param keep number
---@return table
function functions.take_checkpoint(keep)
    while box.info.gc().checkpoint_is_in_progress do
        host.sleep(CHECKPOINT_PAUSE)
    end
    if backed_up() and backed_up() ~= kept.signature then
        error('another backup is in progress there: end it with box.backup.stop()', 0)
    end
    box.snapshot()
    release()
    local paths, deadline = box.backup.start(), host.clock() + keep
    kept.signature, kept.deadline = backed_up(), deadline
    host.spawn('vshard.backup', function()
        while kept.deadline == deadline and host.clock() < deadline do
            host.sleep(math.min(deadline - host.clock(), 60))
        end
        if kept.deadline == deadline then
            release()
        end
    end)
    local memtx, vinyl = engine_files(box.cfg.memtx_dir), engine_files(box.cfg.vinyl_dir)
    for _, path in ipairs(paths) do
        local engine = path:endswith('.snap') and memtx or vinyl
        table.insert(engine.files, (fio.abspath(path):sub(#engine.directory + 1):gsub('^/', '')))
    end
    local uuids = {}
    for _, member in box.space._cluster:pairs() do
        table.insert(uuids, { host.lower(member[3]) or member[2], member[2] })
    end
    return { memtx = memtx, vinyl = vinyl, uuids = uuids }
end

return functions
