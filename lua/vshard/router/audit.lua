-- Watches for buckets with two owners or none, and for a `bucket_count` that is not the
-- cluster's. The verdicts come from src/routing/ownership.rs.

local Routes = require('vshard.router.routes')
local errors = require('vshard.error')
local host = require('vshard.host')
local log = require('vshard.log')
local native = require('vshard.native')
local parallel = require('vshard.parallel')

local SWEEP_TIMEOUT = 2

---@class vshard.Findings
---@field doubled? string
---@field lost? string
---@field miscount? string
---@field highest_listed? integer

local audit = {}

---Each master's records of the buckets. Raises an error if a master does not answer.
---@param router vshard.Router
---@param buckets integer[]
---@return table<integer, table[]>
local function sweep(router, buckets)
    local sightings, deadline = {}, host.clock() + SWEEP_TIMEOUT
    for _, bucket in ipairs(buckets) do
        sightings[bucket] = {}
    end
    local _, failures = parallel(router.cluster.replicasets, function(replicaset, id)
        for _, bucket in ipairs(buckets) do
            local record, err =
                Routes.stat(replicaset, bucket, { deadline = deadline, is_write = true })
            if err then
                return nil, err
            elseif record and native.statuses[record.status] then
                local generation = type(record.opts) == 'table' and record.opts.generation or 0
                table.insert(
                    sightings[bucket],
                    { replicaset = id, status = record.status, generation = generation }
                )
            end
        end
    end)
    if next(failures) then
        error(select(2, next(failures)), 0)
    end
    for _, seen in pairs(sightings) do
        table.sort(seen, function(a, b)
            return a.replicaset < b.replicaset
        end)
    end
    return sightings
end

---Names the suspects that two sweeps find to be of that kind.
---@param router vshard.Router
---@param suspects integer[]
---@param total integer How many suspects there are, named or not.
---@param kind 'doubled'|'lost'
---@return string?
local function confirm(router, suspects, total, kind)
    if #suspects == 0 then
        return nil
    end
    local first, second, named = sweep(router, suspects), sweep(router, suspects), {}
    for _, bucket in ipairs(suspects) do
        local finding = native.confirm_suspect(first[bucket], second[bucket])
        if finding.kind == kind then
            local owners = finding.owners and (' (%s)'):format(table.concat(finding.owners, ', '))
            table.insert(named, ('%d%s'):format(bucket, owners or ''))
        end
    end
    local more = total > #suspects and (' and up to %d more'):format(total - #suspects) or ''
    return #named > 0 and table.concat(named, ', ') .. more or nil
end

---@param ours integer
---@param mismatch { theirs: integer, refuses_calls: boolean }
---@return string
local function describe_mismatch(ours, mismatch)
    local text = "this router's bucket_count is %d, but the cluster's "
    if mismatch.refuses_calls then
        text = text .. 'is %d. Calls are refused until the router is restarted with that count'
    else
        text = text .. 'seems to be %d. Give every router and storage the count that the cluster '
        text = text .. 'was bootstrapped with'
    end
    return text:format(ours, mismatch.theirs)
end

---Compares the router's `bucket_count` with what the storages report and hold.
---@param router vshard.Router
function audit.check_count(router)
    local reported, highest, is_whole = {}, 0, true
    for _, replicaset in pairs(router.cluster.replicasets) do
        local has_reported = false
        for _, instance in pairs(replicaset.instances) do
            if instance.view.bucket_count then
                table.insert(reported, instance.view.bucket_count)
                highest, has_reported = math.max(highest, instance.view.highest_bucket or 0), true
            end
        end
        is_whole = is_whole and has_reported
    end
    local findings, ours = router.findings, router.config.options.bucket_count
    -- A replicaset that is out of reach may hold higher buckets than the others, and one that has
    -- just got the last bucket may not have said so yet.
    local listed, known = findings.highest_listed or 0, nil
    if is_whole then
        known = math.max(highest, listed == ours and ours or 0)
    elseif highest > ours or listed > 0 then
        known = math.max(highest > ours and highest or 0, listed)
    end
    local mismatch = native.check_bucket_count(ours, reported, known)
    local text = mismatch and describe_mismatch(ours, mismatch)
    if text and text ~= findings.miscount then
        log.error('router %s: %s', router.name, text)
    end
    findings.miscount = text
    router:refuse_calls(mismatch and mismatch.refuses_calls and text or nil)
end

---Judges a complete listing. Returns false if anything is wrong, or may be.
---@param router vshard.Router
---@param census any
---@return boolean
function audit.check_owners(router, census)
    local findings, suspects = router.findings, census:suspects(native.NAMED_IN_ALERT)
    local doubled = confirm(router, suspects.doubled, suspects.doubled_count, 'doubled')
    local lost
    -- Before the bootstrap every bucket is missing, and none is lost.
    if suspects.highest > 0 then
        lost = confirm(router, suspects.missing, suspects.missing_count, 'lost')
    end
    if doubled and doubled ~= findings.doubled then
        log.error('router %s: %s', router.name, errors.new('DOUBLED_BUCKETS', doubled).message)
    end
    findings.doubled, findings.lost = doubled, lost
    -- The last bucket is missing from a listing while it moves.
    local is_end_known = lost or suspects.missing_count == 0
    findings.highest_listed = is_end_known and suspects.highest or findings.highest_listed
    audit.check_count(router)
    return not doubled and not lost
end

return audit
